// Where the time went: stacked bars over wall time, each cause's total, and the best changes.

const WIDEST_BAR = 60;
const DAY = new Intl.DateTimeFormat("en-GB", { day: "numeric", month: "short" });

function timeLabels(_plot, ticks, _axis, _space, seconds) {
  return ticks.map((tick) => {
    const date = new Date(tick * 1000);
    const clock = date.toTimeString().slice(0, seconds < 60 ? 8 : 5);
    return seconds >= 86400 || clock === "00:00" ? DAY.format(date) : clock;
  });
}

class Bars {
  /** `tick` labels the axis. `describe(value, name, period)` words one layer in the tooltip. */
  constructor(card, { tick, describe, open, increments, legend = true }) {
    Object.assign(this, { edges: [], layers: [], top: 1 });
    const plot = (this.plot = newPlot(card, this.paint.bind(this), {
      height: 190,
      padding: [8, 26, 0, 0],
      scales: {
        x: { range: () => (this.edges.length ? [this.edges[0], this.edges.at(-1)] : [null, null]) },
        y: { range: () => [0, this.top] },
      },
      axes: [
        axis({ size: 22, space: 70, values: timeLabels, grid: { show: false } }),
        axis({ size: 52, values: (_, ticks) => ticks.map(tick), ...(increments && { incrs: increments }) }),
      ],
    }));
    if (legend) this.legend = card.appendChild(element("div", { className: "legend" }));
    const periodAt = (event) => {
      const time = plot.posToVal(cursorX(plot, event), "x");
      return this.edges.slice(0, -1).findLastIndex((edge) => edge <= time);
    };
    addTip(plot.over, (event) => {
      const period = periodAt(event);
      if (period < 0) return [];
      const layers = this.layers.filter(([, values]) => values[period] > 0).reverse();
      const lines = layers.map(([name, values]) => labelled(name, describe(values[period], name)));
      return [`${moment(this.edges[period])} to ${moment(this.edges[period + 1])}`, ...lines];
    });
    if (!open) return;
    plot.over.style.cursor = "pointer";
    plot.over.addEventListener("click", (event) => {
      const period = periodAt(event);
      if (period >= 0) open(this.edges[period], this.edges[period + 1]);
    });
  }

  /** `layers` are [name, a value for each period], from the bottom up. */
  show(edges, layers, top) {
    Object.assign(this, { edges, layers, top });
    if (this.legend) patch(this.legend, ...layers.map(([name]) => labelled(name)));
    this.plot.setData([edges, edges.map(() => 0)]);
  }

  paint(ctx, x, y) {
    const heights = this.edges.map(() => 0);
    for (const [name, values] of this.layers) {
      ctx.fillStyle = colourOf(name);
      values.forEach((value, i) => {
        const [left, right] = [Math.round(x(this.edges[i])), Math.round(x(this.edges[i + 1]))];
        const base = y(heights[i]);
        const gap = right - left > 40 ? Math.round(Math.max((right - left) / 5, (right - left - WIDEST_BAR * uPlot.pxRatio) / 2)) : 0;
        ctx.fillRect(left + gap, base, Math.max(1, right - left - 1 - 2 * gap), y((heights[i] += value)) - base);
      });
    }
  }
}

const tallest = (layers) => Math.max(0, ...(layers[0]?.[1] ?? []).map((_, i) => sum(layers.map(([, values]) => values[i]))));

const goodputBars = new Bars(byId("goodput"), {
  tick: (share) => `${short(100 * share)}%`,
  describe: (share, cause) => `${words(cause)} ${percent(share, 2)}`,
});
const ageBars = new Bars(byId("ages"), {
  tick: (seconds) => duration(seconds).replace(/\.0+ /, " "),
  describe: (seconds) => `at most ${duration(seconds)} old`,
  increments: [0.5, 1, 2, 5, 10, 20, 30, 60, 120, 300, 600, 1200, 1800, 3600, 7200, 21600, 43200,
    ...WHOLE_TICKS.map((days) => 86400 * days)],
  legend: false,
});

const showPeriods = onChange((periods) => {
  if (!periods) return [goodputBars, ageBars].forEach((bars) => bars.show([], [], 1));
  const { edges, seconds } = periods;
  const totals = edges.slice(1).map((_, i) => sum(Object.values(seconds).map((values) => values[i])));
  const shares = (cause) => [cause, seconds[cause].map((value, i) => value / (totals[i] || 1))];
  const lost = Object.keys(seconds).filter((cause) => cause !== "useful" && sum(seconds[cause]) > 0).map(shares);
  // Useful time fills each bar to 100%. The axis stops above the losses, which are the news.
  goodputBars.show(edges, [...lost, shares("useful")], Math.min(1, 1.15 * tallest(lost)) || 1);
  const ages = [["storage", periods.checkpoint_age]];
  ageBars.show(edges, ages, 1.1 * tallest(ages) || 1);
});

function showCauses({ goodput: { seconds, wall_seconds: wall }, advice }) {
  const causes = Object.entries(seconds).filter(([, spent]) => spent >= 0.005).sort((a, b) => b[1] - a[1]);
  patch(byId("causes"), table([["Cause", "text"], ["Time", "number"], ["Share", "number"]],
    causes.map(([cause, spent]) => ({ key: cause, cells: [labelled(cause), duration(spent), percent(spent / wall, 2)] }))));
  const items = advice.slice(0, 3).map(({ change, saved_seconds: saved, goodput_gain: gain }) =>
    element("li", {}, change, small(`about ${duration(saved)} so far, or ${(100 * gain).toFixed(2)} points of goodput`)));
  patch(byId("advice"), items.length ? element("ol", {}, ...items) : element("p", { className: "hint" }, "Nothing so far."));
}
