// The first view: what matters most, ranked, with links into the code.

const MOST_ROWS = 8;
const LAST_STAGE_ALONE = "None is known, but the last stage alone cannot tell.";
const TIME_BASIS = {
  profile: "measured, for one call on one device",
  estimate: "estimated from the GPU's peak rates: nothing was run",
  model: "not measured, but modelled from operations and bytes",
};

function summaryView(program) {
  const cards = [
    costliest(program),
    overhead(program),
    peak(program),
    h(".stack", uncertain(program), notComputed(program)),
  ];
  const notes = [...program.caveats, ...program.timing.notes, ...(program.memory?.warnings ?? [])];
  const content = [tiles(program), notes.map((it) => h("p.note", it)), h(".cards", cards)];
  return { element: h(".document", h(".column", content)), update() {} };
}

function card(name, title, subtitle, ...content) {
  return h(`section.card.${name}`, h(".head", h("h2", title), h("span.faint", subtitle)), content);
}

function tiles(program) {
  const { timing, memory, kernels, equations, stages, versions } = program;
  const tile = (name, figure, note) =>
    h(".tile", h("span.faint", name), h("b", figure), h("span.faint", note));
  const devices = program.devices > 1 ? ` ×${program.devices}` : "";
  const changed = stages.slice(1).filter((it) => it.changed).length;
  const made = [
    versions.jax && `jax ${versions.jax}`,
    program.basis === "passes" && `${changed} passes changed it`,
  ];
  const timed =
    timing.basis === "profile" ? `busy, mean of ${counted(timing.steps, "call")}` : "estimated";
  const kinds = Object.entries(memory?.allocated ?? {});
  return h(
    ".tiles",
    program.platform &&
      tile("Compiled for", program.platform + devices, made.filter(Boolean).join(", ")),
    program.measured && tile("Time a call", duration(timing.seconds), timed),
    memory &&
      tile(
        "Peak memory",
        size(memory.peak_bytes),
        kinds
          .slice(0, 2)
          .map(([kind, bytes]) => `${size(bytes)} ${kind}`)
          .join(", "),
      ),
    tile(
      "Equations",
      grouped(equations.length),
      tally(equations, (it) => it.fate ?? "unknown"),
    ),
    tile(
      "Kernels",
      grouped(kernels.length),
      tally(kernels, (it) => it.evidence),
    ),
  );
}

function costliest(program) {
  const lines = ranked(
    program.staged.filter((it) => it.seconds),
    (it) => it.seconds,
  );
  const share = (seconds) => percent(seconds, program.timing.seconds);
  const rows = lines.map((it) => () => [
    program.measured && duration(it.seconds),
    share(it.seconds),
    bar(Object.entries(it.parts), lines[0].seconds, share),
    lineLink(it),
    sourceOf(it),
  ]);
  const columns = [program.measured ? ">time" : "", ">share", "", "line", "*source"];
  const content = [
    table(columns, rows, MOST_ROWS),
    legend(PARTS.filter((part) => lines.some((it) => it.parts[part]))),
  ];
  return card(
    "costliest",
    "Costliest lines",
    TIME_BASIS[program.timing.basis],
    lines.length ? content : empty("No kernel has a source position."),
  );
}

function overhead(program) {
  const { timing, measured } = program;
  const fused = (measured ? timing.fused_overhead : []).map(([place, seconds]) => ({
    seconds,
    what: h("span.faint", "other data movement"),
    lines: [place],
  }));
  const entries = [...movementEntries(program), ...fused];
  const rows = ranked(entries, (it) => (measured ? it.seconds : it.bytes)).map((it) => () => [
    measured && duration(it.seconds),
    it.bytes !== undefined && (it.unbounded ? "≥ " : "") + size(it.bytes),
    it.what,
    it.pass,
    it.lines.length ? listed(it.lines, 2, (place) => lineLink(program.line(place))) : "unknown",
  ]);
  const share = measured
    ? `${percent(program.overhead, timing.seconds)} of the time`
    : "copies and collectives, for one call";
  const none =
    program.basis === "metadata" ? LAST_STAGE_ALONE : "XLA added no copy and no collective.";
  const columns = [measured ? ">time" : "", ">bytes", "what", "made by", "*because of"];
  return card(
    "overhead",
    "Overhead that XLA added",
    share,
    rows.length ? table(columns, rows, MOST_ROWS) : empty(none),
  );
}

/** What the layers repeat is counted. */
function movementEntries(program) {
  const key = (it) => JSON.stringify([it.lines, it.opcode, it.added]);
  return groupsOf(program.timing.movements, key).map((alike) => {
    const [{ instruction, opcode, added, lines }] = alike;
    const { id, created_by } = program.instructions[instruction];
    return {
      seconds: sum(alike, (it) => program.instructions[it.instruction].seconds * it.share),
      bytes: sum(alike, (it) => it.bytes),
      unbounded: alike.some((it) => it.executions === null),
      what: link(
        `hlo:${id}`,
        repeated(
          opcode,
          sum(alike, (it) => it.executions ?? 1),
        ),
      ),
      pass: added ? created_by : h("span.faint", "the code itself"),
      lines,
    };
  });
}

function peak(program) {
  const { memory } = program;
  if (!memory?.lines.length)
    return card("peak", "Peak memory", "", empty("The record has no buffer assignment."));
  const rows = memory.lines.map(([place, bytes, reasons]) => () => {
    const line = program.line(place);
    return [
      size(bytes),
      bar(Object.entries(reasons), memory.lines[0][1], size),
      lineLink(line),
      sourceOf(line),
    ];
  });
  const reasons = REASONS.filter((reason) => memory.lines.some((it) => reason in it[2]));
  return card(
    "peak",
    "Peak memory",
    `${size(memory.peak_bytes)} a device`,
    table([">bytes", "", "line", "*source"], rows, MOST_ROWS),
    legend(reasons),
  );
}

function uncertain(program) {
  const doubt = (it) =>
    unexplained(it) ? "unexplained" : it.evidence === "inferred" && "inferred";
  const kernels = program.kernels.filter(doubt);
  const lineOf = (it) => linesOf(answerable(it)).at(-1);
  const groups = groupsOf(kernels, (it) => `${doubt(it)} ${lineOf(it)?.name}`);
  const weight = (alike) => sum(alike, (it) => it.seconds);
  const rows = ranked(groups, weight).map((alike) => () => [
    badge(doubt(alike[0])),
    lineLink(lineOf(alike[0])),
    listed(alike, 2, instructionLink),
  ]);
  const unknown = program.equations.filter((it) => it.fate === "unknown");
  for (const alike of groupsOf(unknown, (it) => it.line)) {
    const equation = (it) => link(`equation:${it.number}`, it.primitive);
    rows.push(() => [
      badge("fate unknown", "unknown"),
      lineLink(alike[0].line),
      listed(alike, 3, equation),
    ]);
  }
  const lost =
    program.measured &&
    program.unattributed > 0 &&
    h("p", `${percent(program.unattributed, program.timing.seconds)} of the time is on no line.`);
  return card(
    "uncertain",
    "Inferred or unexplained",
    `${grouped(kernels.length)} of ${counted(program.kernels.length, "kernel")}`,
    rows.length
      ? table(["", "line", "*what"], rows, MOST_ROWS)
      : empty("Every kernel is bisimilar to its origin, or was checked against it."),
    lost,
  );
}

function notComputed(program) {
  const lines = program.staged.filter((it) => lostFates(it.equations));
  const rows = lines.map((line) => () => {
    const passes = distinct(withoutJits(line.equations).map((it) => it.decided_by)).filter(Boolean);
    return [
      lostFates(line.equations).map((it) => badge(it)),
      listed(passes, 1),
      lineLink(line),
      sourceOf(line),
    ];
  });
  const none =
    program.basis === "metadata" ? LAST_STAGE_ALONE : "Every line is computed, at least in part.";
  return card(
    "removed",
    "Lines not computed as written",
    counted(lines.length, "line"),
    rows.length ? table(["fate", "by", "line", "*source"], rows, MOST_ROWS) : empty(none),
  );
}
