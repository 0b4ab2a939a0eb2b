// What `covan why` says of the selection.

const EVIDENCE = {
  bisimilar: "at every pass it had the same structure as before",
  checked: "it was rewritten, and each rewrite gave the same numbers",
  inferred: "a step of its history could not be checked",
};
const MOST_STACKS = 3;

function details(selection) {
  const { instruction, line } = selection;
  return [
    line?.text && h("p.quoted", sourceOf(line)),
    instruction && h("p.quoted", h("code", coloured(instruction.text, "hlo"))),
    facts(instruction ? instructionFacts(selection) : equationFacts(selection)),
    instruction ? instructionTables(selection) : equationTables(selection),
    stacks(selection),
  ];
}

function facts(entries) {
  const known = Object.entries(entries).filter(([, value]) => value);
  return h(
    "dl",
    known.map(([name, value]) => [h("dt", name), h("dd", value)]),
  );
}

function timeFact(program, seconds) {
  const note = program.timing.basis === "estimate" ? ", estimated" : "";
  const share = percent(seconds, program.timing.seconds);
  return program.measured && seconds > 0 && `${duration(seconds)}, ${share} of a call${note}`;
}

function instructionFacts({ program, instruction: it, instructions }) {
  const collective = instructions.find(
    (inner) => inner.collective && inner.kernel === it.kernel,
  )?.collective;
  const meaning = program.basis === "metadata" ? "from XLA's metadata" : EVIDENCE[it.evidence];
  return {
    inside: it.parent && instructionLink(it.parent),
    time: timeFact(
      program,
      sum(instructions, (inner) => inner.seconds),
    ),
    "made by": it.created_by && [
      link(`pass:${it.created_by}`, it.created_by),
      it.added && " (no line asks for it)",
    ],
    runs:
      it.executions !== 1 &&
      (it.executions === null ? "in a loop" : `${grouped(it.executions)} times a call`),
    moves: collective && `${size(collective.bytes)} on each device`,
    what: collective?.told.length > 0 && collective.told.map((text) => h("", text)),
    evidence: [badge(it.evidence), ` ${meaning}`],
    reason: it.reason !== null && program.reasons[it.reason],
  };
}

function equationFacts({ program, equations, line, calls }) {
  const held = !calls && program.memory?.lines.find(([place]) => program.line(place) === line);
  const called = line && !calls && program.beneath(line.name).length - line.equations.length;
  const only = equations.length === 1 && equations[0];
  return {
    gives: only && h("code", only.results.join(", ")),
    scope: only && only.scope,
    time: timeFact(
      program,
      sum(equations, (it) => it.seconds),
    ),
    memory: held && `${size(held[1])} at the peak`,
    calls:
      called > 0 &&
      link(`calls:${line.name}`, `${counted(called, "more equation")} in other functions`),
  };
}

function instructionTables({ instruction: it, equations }) {
  const relation = it.idle
    ? "It serves"
    : it.added
      ? "It moves the tensor of"
      : "It does the work of";
  const causes = new Set(it.caused_by);
  const work = equations.filter((equation) => !causes.has(equation));
  return [
    causes.size > 0 && [h("h3", "XLA added it because of"), linesTable(it.caused_by)],
    work.length > 0 && [h("h3", relation), linesTable(work)],
    !equations.length &&
      empty(it.idle || it.has_origin ? "It comes from no equation." : "Its origin is unknown."),
  ];
}

function linesTable(equations) {
  const rows = groupsOf(equations, (it) => `${it.line?.name} ${it.direction}`).map(
    (alike) => () => {
      const named = groupBy(
        alike,
        (it) => it.primitive + (it.fate === "computed" ? "" : ` (${it.fate})`),
      );
      const primitives = listed([...named], 5, ([name, same]) => repeated(name, same.length));
      return [lineLink(alike[0].line), alike[0].direction, primitives];
    },
  );
  return table(["", "", "*"], rows, 8);
}

function equationTables({ equations, instructions, line, calls }) {
  const key = (it) => `${it.primitive} ${it.direction} ${fateOf(it)}`;
  const rows = groupsOf(withoutJits(equations), key).map((alike) => () => {
    const [first] = alike;
    const twins = first.fate === "merged" ? linesOf(alike.map((it) => it.same_as ?? it)) : [];
    const into = twins.filter((it) => it !== line);
    return [
      [
        link(`equation:${first.number}`, repeated(first.primitive, alike.length)),
        " ",
        h("span.faint", first.direction),
      ],
      [
        badge(first.fate ?? "unknown"),
        first.decided_by && h("span.decided", `by ${first.decided_by}`),
        into.length > 0 && h("span.decided", "into ", listed(into, 1, lineLink)),
      ],
      listed(
        union(alike, (it) => it.kernels),
        2,
        instructionLink,
      ),
    ];
  });
  const added = kernelsOf(instructions).filter((it) => it.added);
  return [
    (!line || calls) && [h("h3", "Written on"), h("p", listed(linesOf(equations), 8, lineLink))],
    table(["equation", "fate", "*kernels"], rows, 8),
    added.length > 0 && [
      h("h3", "Data movement that XLA added for it"),
      table(
        ["", "", "*"],
        added.map((it) => () => [instructionLink(it), it.created_by, h("code", it.type)]),
        4,
      ),
    ],
  ];
}

function stacks({ program, equations }) {
  const found = new Map();
  for (let frame of distinct(equations.map((it) => it.frame))) {
    const frames = [];
    for (; frame; frame = frame.caller) if (frame.user) frames.push(frame);
    if (frames.length > 1) found.set(frames.map((it) => it.name).join("\n"), frames);
  }
  const step = (it, n) => [n > 0 && " ← ", `${it.function} `, lineLink(program.lines.get(it.name))];
  const more = found.size > MOST_STACKS ? ` (${MOST_STACKS} of ${found.size})` : "";
  const shown = [...found.values()].slice(0, MOST_STACKS);
  return found.size > 0 && [h("h3", `Stacks${more}`), shown.map((it) => h("p", it.map(step)))];
}
