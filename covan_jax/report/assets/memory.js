// The bytes alive at each step of the schedule, and the buffers at one of them.

const REASONS = [
  "argument",
  "constant",
  "output",
  "saved for backward",
  "temporary",
  "copy",
  "workspace",
];
const CHART = { width: 1200, height: 260, left: 76, top: 22, bottom: 24, columns: 1200 };

function spansOf(program) {
  return program.memory.spans.map(
    ([first, last, bytes, reason, shape, name, instruction, place, isWritten]) => ({
      first,
      last,
      bytes,
      reason,
      shape,
      name,
      instruction: program.instructions[instruction],
      line: program.line(place),
      isSetAside: !isWritten,
    }),
  );
}

/** By reason, then by step: the bytes alive for that reason and all before it. */
function stackedBytes(spans, steps) {
  let below = new Float64Array(steps);
  return REASONS.map((reason) => {
    const changes = new Float64Array(steps + 1);
    for (const it of spans.filter((span) => span.reason === reason)) {
      changes[it.first] += it.bytes;
      changes[it.last + 1] -= it.bytes;
    }
    let alive = 0;
    return (below = below.map((bytes, step) => bytes + (alive += changes[step])));
  });
}

function memoryView(program) {
  const { memory } = program;
  const [spans, steps] = [spansOf(program), memory.schedule.length];
  const layers = stackedBytes(spans, steps);
  const totals = layers.at(-1);
  const running = (step) => program.instructions[memory.schedule[step]];
  const shownStep = () => clamp(Number.parseInt(state.step ?? memory.step) || 0, 0, steps - 1);
  const place = (step) => `step ${grouped(step)} of ${grouped(steps)}`;
  const chart = memoryChart(layers, memory, {
    hover: (step) =>
      showStatus(
        h("b", `${size(totals[step])} alive`),
        h("span", place(step)),
        h("span", running(step)?.id),
      ),
    choose: (step) => go({ step }),
  });
  const below = h(".cards");
  const reasons = REASONS.filter((reason) => spans.some((it) => it.reason === reason));
  const top = card(
    "timeline",
    "Memory timeline",
    "bytes alive or set aside on one device. Click a step to see its buffers.",
    chart.element,
    legend(reasons),
  );

  function update() {
    const step = shownStep();
    const alive = ranked(
      spans.filter((it) => it.first <= step && step <= it.last),
      (it) => it.bytes,
    );
    const where = [
      place(step),
      running(step) && [", in ", instructionLink(running(step))],
      step === memory.step
        ? ": the peak"
        : [". ", h("a", { href: urlWith({ step: null }) }, "Go to the peak")],
    ];
    chart.mark(step);
    fill(
      below,
      card("alive", `${size(totals[step])} alive`, where, aliveByLine(alive)),
      card("buffers", "Largest buffers", counted(alive.length, "buffer"), buffersTable(alive)),
    );
  }
  const move = (by) => go({ step: clamp(shownStep() + by, 0, steps - 1) }, { small: true });
  return { element: h(".document", h(".column", top, below)), update, move };
}

function memoryChart(layers, memory, { hover, choose }) {
  const { width, height, left, top, bottom } = CHART;
  const totals = layers.at(-1);
  const steps = totals.length;
  const x = (step) => left + ((width - left) * step) / steps;
  const y = (bytes) =>
    height - bottom - ((height - bottom - top) * bytes) / (memory.peak_bytes || 1);
  // Where steps are narrower than a pixel, the fullest of them is drawn, so no peak is lost.
  const stride = Math.ceil(steps / CHART.columns);
  const columns = [];
  for (let start = 0; start < steps; start += stride) {
    const part = totals.subarray(start, start + stride);
    columns.push([start + part.indexOf(Math.max(...part)), start + part.length]);
  }
  const area = (bytes, n) =>
    svg("path", {
      "data-series": REASONS[n],
      d: `M${left} ${y(0)}${columns.map(([step, end]) => `V${y(bytes[step])}H${x(end)}`).join("")}V${y(0)}Z`,
    });
  const label = (x, y, anchor, text) => svg("text", { x, y, "text-anchor": anchor }, text);
  const level = (bytes) => [
    svg("path.rule", { d: `M${left} ${y(bytes)}H${width}` }),
    label(left - 8, y(bytes) + 4, "end", size(bytes)),
  ];
  const marker = svg("path.marker");
  const element = svg(
    "svg.chart",
    { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": "Bytes alive by step" },
    [0, 0.25, 0.5, 0.75, 1].map((it) => level(Math.round(it * memory.peak_bytes))),
    layers.map(area).reverse(),
    label(width, top - 6, "end", "all that XLA allocates"),
    label(left, height - 6, "start", "start of the schedule"),
    label(width, height - 6, "end", `step ${grouped(steps)}`),
    marker,
  );
  function stepAt(event) {
    const box = element.getBoundingClientRect();
    const along = ((event.clientX - box.left) * width) / box.width;
    return clamp(Math.floor(((along - left) * steps) / (width - left)), 0, steps - 1);
  }
  element.onmousemove = (event) => hover(stepAt(event));
  element.onclick = (event) => choose(stepAt(event));
  return {
    element,
    mark: (step) => marker.setAttribute("d", `M${x(step + 0.5)} ${top - 8}V${y(0) + 4}`),
  };
}

function aliveByLine(alive) {
  const bytes = (spans) => sum(spans, (it) => it.bytes);
  const groups = ranked(
    groupsOf(alive, (it) => it.line),
    bytes,
  );
  const rows = groups.map((alike) => () => {
    const parts = REASONS.map((reason) => [
      reason,
      bytes(alike.filter((it) => it.reason === reason)),
    ]);
    return [
      size(bytes(alike)),
      bar(parts, bytes(groups[0]), size),
      lineLink(alike[0].line),
      sourceOf(alike[0].line),
    ];
  });
  return table([">bytes", "", "line", "*source"], rows, 12);
}

function buffersTable(alive) {
  const rows = alive.map((it) => () => [
    size(it.bytes),
    h("code", it.shape),
    it.isSetAside ? `${it.reason} (set aside)` : it.reason,
    lineLink(it.line),
    it.instruction ? link(`hlo:${it.instruction.id}`, it.name) : it.name,
  ]);
  return table([">bytes", "shape", "why", "line", "*name"], rows, 12);
}
