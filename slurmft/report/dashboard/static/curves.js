// The scalars by step, with the run's incidents and marks, and the other runs' curves behind them.

const TITLES = new Map(Object.entries({
  loss: "Loss", validation_loss: "Validation loss", grad_norm: "Gradient norm", lr: "Learning rate",
  tokens_per_second: "Tokens per second", utilization: "Model FLOPs utilization",
  step_time_ms: "Step time (ms)", data_wait_ms: "Wait for data (ms)",
}));
const FLAGS = new Map(Object.entries({
  fork: ["F", "fork"], phase: ["P", "phase"], change: ["C", "config change"], skip: ["S", "skipped batches"],
}));
const SHIFT = "expected_shift"; // This scalar is shown as marks.
const NO_SERIES = { points: [[], [], [], []], abandoned: [], not_finite: [] };
const POINTS = 700;
const MARK_PIXELS = 9;
const FEW_MARKS = 40; // With more in view, only the wide chart has room for them.
const RULE_PIXELS = 25; // With less than this for each mark, their lines would hide the curve.
const LONG_RUN_STEPS = 10000;
const charts = new Map();
let allCurves = []; // the server's last answer for each run
let curvesAsked = 0;

async function loadCurves() {
  const asked = ++curvesAsked;
  const [first, last] = viewRange("zoom") ?? [];
  const query = { ...(last && { first, last }), points: POINTS };
  const answers = await Promise.allSettled(RUN_NAMES.map((_, run) => ask("curves", { run, ...query })));
  if (asked !== curvesAsked) return;
  allCurves = answers.map(({ value }, run) => value ?? allCurves[run] ?? { end: 0, series: {} });
  const failed = answers.find(({ status }) => status === "rejected");
  patch(byId("curves-problem"), failed && `These curves are out of date: ${failed.reason.message}`);
}

function marksOf(run) {
  const shifts = allCurves[shownRun()]?.series[SHIFT]?.points[0] ?? [];
  const isNew = (step) => !run.marks.some((mark) => mark.kind === "phase" && Math.abs(mark.step - step) < 1);
  const expected = shifts.filter(isNew).map((step) => ({ step, kind: "phase", text: "the loss was expected to shift" }));
  return [...run.marks, ...expected];
}

function showCurves(run) {
  if (!allCurves.length) return;
  const marks = marksOf(run);
  const nanSteps = marks.filter(({ kind }) => kind === "nan").map(({ step }) => step);
  const end = Math.max(1, run.step, ...nanSteps, ...allCurves.map((curves) => curves.end));
  const range = viewRange("zoom") ?? [0, end];
  const names = new Set(allCurves.flatMap(({ series }) => Object.keys(series)).filter((name) => name !== SHIFT));
  if (nanSteps.length) names.add("loss");
  arrangeCharts([...names]);
  const inView = ({ step }) => step >= range[0] && step <= range[1];
  const incidents = run.incidents.map((incident, number) => ({ ...incident, number })).filter(inView);
  for (const [name, chart] of charts) {
    const lines = allCurves.map(({ series }) => (Object.hasOwn(series, name) ? series[name] : NO_SERIES));
    chart.show({ range, lines, incidents, marks: marks.filter(inView) });
  }
  showZoom(range, end);
  showMarks(marks, charts.size);
  patch(byId("no-curves"), !charts.size && (run.no_steps ?? "No step has been reported."));
}

function arrangeCharts(names) {
  for (const name of [...charts.keys()].filter((name) => !names.includes(name))) {
    charts.get(name).remove();
    charts.delete(name);
  }
  const order = [...TITLES.keys(), ...names];
  // Every card takes its place before any plot measures its own.
  const added = names.filter((name) => !charts.has(name)).map((name) => [name, byId("curves").appendChild(
    element("section", { className: name === "loss" ? "wide" : "", data: { scalar: name }, style: { order: order.indexOf(name) } }))]);
  for (const [name, card] of added) charts.set(name, new Curve(name, card));
}

/** The key to the marks, and a list of them for the keyboard. */
function showMarks(marks, hasCharts) {
  const flag = (kind) => element("span", { className: kind === "nan" ? "cross" : "flag" }, FLAGS.get(kind)?.[0] ?? "×");
  const kinds = [...new Set(marks.map(({ kind }) => kind))];
  byId("curves-key").hidden = byId("zoom").hidden = !hasCharts;
  patch(byId("mark-kinds"), ...kinds.map((kind) => element("span", {}, flag(kind), FLAGS.get(kind)?.[1] ?? "NaN")));
  byId("marks").parentNode.hidden = !marks.length;
  showPaged("marks", 10, marks.toReversed(), [["Step", "number"], ["Mark", "text"]], ({ step, kind, text }) => ({
    key: `${step} ${text}`,
    cells: [whole(step), [flag(kind), text]],
    opens: { zoom: zoomAround(step, step), scrollTo: "training" },
  }));
}

/** A series has columns of steps, lows, means and highs. This gives a row for each point. */
const rowsOf = ({ points: [steps, lows, means, highs] }) => steps.map((step, i) => [step, lows[i], means[i], highs[i]]);

class Curve {
  constructor(name, card) {
    Object.assign(this, { name, card });
    this.format = name === "utilization" ? (value) => `${short(100 * value)}%` : short;
    const title = TITLES.get(name) ?? name.replace(/^validation_loss\//, "Validation loss: ");
    this.button = element("button", { title: "Logarithmic scale", onclick: () => setView(toggled("log", name)) }, "log");
    card.append(element("h3", {}, title, this.button));
  }

  remove() {
    removePlot(this.plot);
    this.card.remove();
  }

  /** `lines` has a series for each run. `incidents` and `marks` are those in the `range` of steps. */
  show({ range, lines, incidents, marks }) {
    const isLog = viewList("log").includes(this.name);
    const hasRoom = (some) => some.length <= FEW_MARKS || this.card.matches(".wide");
    const flags = marks.filter(({ kind }) => kind !== "nan");
    this.range = range;
    this.lines = lines.map(rowsOf);
    this.undone = lines[shownRun()].abandoned;
    this.incidents = hasRoom(incidents) ? incidents : [];
    this.flags = hasRoom(flags) ? flags : [];
    this.nans = [
      ...lines[shownRun()].not_finite.filter((step) => step >= range[0] && step <= range[1]).map((step) => ({ step, text: "NaN or infinite" })),
      ...marks.filter(({ kind }) => kind === "nan" && this.name === "loss"),
    ];
    const needsPlot = isLog !== this.isLog;
    this.button.ariaPressed = String((this.isLog = isLog));
    this.bounds = this.findBounds();
    if (needsPlot) this.build();
    this.plot.setData([range, this.bounds]);
  }

  build() {
    if (this.plot) removePlot(this.plot);
    const label = (format) => (_, ticks) => ticks.map((tick) => (tick === null ? "" : format(tick)));
    const steps = (tick) => (this.range[1] - this.range[0] < 20000 ? whole(tick) : short(tick));
    this.plot = newPlot(this.card, this.paint.bind(this), {
      height: 150,
      padding: [6, 18, 0, 0],
      scales: { x: { time: false, range: () => this.range }, y: { distr: this.isLog ? 3 : 1, range: () => this.bounds } },
      axes: [
        axis({ size: 22, space: 60, values: label(steps), incrs: WHOLE_TICKS }),
        axis({ size: this.name === "lr" ? 66 : 54, space: 24, values: label(this.format) }),
      ],
    });
    addTip(this.plot.over, (event) => this.describe(event));
    addDragZoom(this.plot, (event) => {
      const found = this.incidentAt(event);
      if (found) setView({ incident: found.number });
    });
  }

  findBounds() {
    const [first, last] = this.range;
    // The first steps' loss would squash two months of it into a flat line.
    const isLong = !view.has("zoom") && this.lines.some((rows) => rows.length > 100) && last > LONG_RUN_STEPS;
    const extent = (rows) => rows
      .filter(([step]) => step >= (isLong ? last / 200 : first) && step <= last)
      .flatMap(([, low, , high]) => [low, high])
      .filter((value) => value > 0 || !this.isLog)
      .reduce(([low, high], value) => [Math.min(low, value), Math.max(high, value)], [Infinity, -Infinity]);
    const [kept, undone] = [extent(this.lines.flat()), extent(this.undone.flat())];
    // So would a spike that was rolled back, which runs off the top unless the scale is logarithmic.
    const reach = this.isLog || !(kept[1] > kept[0]) ? Infinity : kept[1] + (kept[1] - kept[0]) / 2;
    let [low, high] = [Math.min(kept[0], undone[0]), Math.max(kept[1], Math.min(undone[1], reach))];
    // Past these, an axis has no ticks to offer. Such a value runs off the edge.
    [low, high] = low > high ? [1, 1] : [low, high].map((value) => Math.max(-1e30, Math.min(1e30, value)));
    if (this.isLog) return uPlot.rangeLog(Math.max(1e-20, low), Math.max(1e-19, high * 1.3), 10, false);
    if (["tokens_per_second", "utilization", "step_time_ms"].includes(this.name)) low = 0;
    const room = high - low > Math.abs(high) * 1e-6 ? high - low : Math.abs(high) || 1;
    return [low >= 0 ? Math.max(0, low - 0.05 * room) : low - 0.05 * room, high + 0.12 * room];
  }

  paint(ctx, x, unsafeY) {
    const { top, height } = this.plot.bbox;
    const y = (value) => Math.max(-100 * height, unsafeY(Math.max(value, this.bounds[0])));
    const trace = (rows, column) => rows.map((row) => [x(row[0]), y(row[column])]);
    const paintLine = (rows, colour, dot = 2 * uPlot.pxRatio) => {
      Object.assign(ctx, { fillStyle: colour, strokeStyle: colour, globalAlpha: 0.25, lineWidth: uPlot.pxRatio });
      outline(ctx, [...trace(rows, 3), ...trace(rows, 1).reverse()]).fill();
      ctx.stroke();
      Object.assign(ctx, { globalAlpha: 1, lineWidth: 1.4 * uPlot.pxRatio });
      outline(ctx, trace(rows, 2)).stroke();
      for (const [left, down] of rows.length < 30 ? trace(rows, 2) : []) ctx.fillRect(left - dot, down - dot, 2 * dot, 2 * dot);
    };
    ctx.lineJoin = "round";
    for (const rows of this.undone) {
      // The line alone is hidden wherever the second try was the same.
      Object.assign(ctx, { fillStyle: theme("undone"), globalAlpha: 0.15 });
      ctx.fillRect(x(rows[0][0]), top, x(rows.at(-1)[0]) - x(rows[0][0]), height);
      paintLine(rows, theme("undone"), rows.length === 1 ? uPlot.pxRatio : 0);
    }
    this.lines.forEach((rows, run) => run === shownRun() || paintLine(rows, runColour(run)));
    paintLine(this.lines[shownRun()], runColour(shownRun()));
    this.paintMarks(ctx, x);
  }

  paintMarks(ctx, x) {
    const { top, height, left, width } = this.plot.bbox;
    const size = MARK_PIXELS * uPlot.pxRatio;
    const inside = (step) => Math.max(left + 0.6 * size, Math.min(x(step), left + width - 0.6 * size));
    const isSparse = (some) => some.length * RULE_PIXELS * uPlot.pxRatio <= width;
    const rule = (step, dashes) => {
      ctx.globalAlpha = 0.4;
      ctx.setLineDash(dashes);
      outline(ctx, [[x(step), top], [x(step), top + height]]).stroke();
      ctx.globalAlpha = 1;
    };
    Object.assign(ctx, { lineWidth: uPlot.pxRatio, textAlign: "center", textBaseline: "middle" });
    for (const { step, kind } of this.incidents) {
      const half = size / (isSparse(this.incidents) ? 2 : 5);
      ctx.fillStyle = ctx.strokeStyle = colourOf(kind);
      outline(ctx, [[inside(step) - half, top], [inside(step) + half, top], [inside(step), top + 0.8 * size]]).fill();
      if (isSparse(this.incidents)) rule(step, []);
    }
    ctx.font = `bold ${size}px sans-serif`;
    for (const { step, kind } of this.flags) {
      ctx.fillStyle = ctx.strokeStyle = theme("dim");
      if (isSparse(this.flags)) rule(step, [size / 3, size / 3]);
      ctx.fillRect(inside(step) - 0.6 * size, top + height - 1.3 * size, 1.2 * size, 1.3 * size);
      ctx.fillStyle = theme("card");
      ctx.fillText(FLAGS.get(kind)[0], inside(step), top + height - 0.6 * size);
    }
    Object.assign(ctx, { fillStyle: theme("bad"), font: `bold ${1.8 * size}px sans-serif` });
    for (const { step } of this.nans) ctx.fillText("×", inside(step), top + 1.8 * size);
  }

  pixelsFrom(step, event) {
    return Math.abs(this.plot.valToPos(step, "x") - cursorX(this.plot, event));
  }

  nearest(items, event, stepOf) {
    const away = (item) => this.pixelsFrom(stepOf(item), event);
    return items.reduce((best, item) => (away(item) < away(best) ? item : best), items[0]);
  }

  incidentAt(event) {
    const found = cursorY(this.plot, event) < 1.5 * MARK_PIXELS && this.nearest(this.incidents, event, ({ step }) => step);
    return found && this.pixelsFrom(found.step, event) < MARK_PIXELS ? found : null;
  }

  /** Gives the value of every line that passes under the pointer, rolled back or not. */
  describe(event) {
    const incident = this.incidentAt(event);
    this.plot.over.style.cursor = incident ? "pointer" : "";
    if (incident) return [labelled(incident.kind), incident.summary];
    const step = this.plot.posToVal(cursorX(this.plot, event), "x");
    const isNear = (other) => this.pixelsFrom(other, event) < MARK_PIXELS || Math.abs(other - step) <= 0.5;
    const passes = (rows) => rows.length && ((rows[0][0] <= step && step <= rows.at(-1)[0]) || isNear(rows[0][0]) || isNear(rows.at(-1)[0]));
    const value = (rows, colour, label) => {
      const [at, low, mean, high] = this.nearest(rows, event, ([at]) => at);
      const spread = low === high ? "" : ` (${this.format(low)} to ${this.format(high)} nearby)`;
      return element("span", {}, swatch(colour), `${label} ${whole(at)}: ${this.format(mean)}${spread}`);
    };
    return [
      ...this.undone.filter(passes).map((rows) => value(rows, theme("undone"), "Rolled back, step")),
      ...this.lines.map((rows, run) => passes(rows) && value(rows, runColour(run), this.lines.length > 1 ? `${RUN_NAMES[run]}, step` : "Step")),
      ...[...this.nans, ...this.flags].filter((mark) => isNear(mark.step)).slice(0, 5).map((mark) => `Step ${whole(mark.step)}: ${mark.text}`),
    ].filter(Boolean);
  }
}

function outline(ctx, points) {
  ctx.beginPath();
  for (const [left, down] of points) ctx.lineTo(left, down);
  return ctx;
}
