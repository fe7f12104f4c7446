// What all charts share. uPlot draws their axes, and each paints its own data.

const WHOLE_TICKS = Array.from({ length: 48 }, (_, i) => [1, 2, 5][i % 3] * 10 ** Math.floor(i / 3));
const plots = new Map(); // each with the observer of its width

function axis(options) {
  const faint = { stroke: () => theme("grid"), width: 1 };
  const font = "11px system-ui, Liberation Sans, sans-serif";
  return { stroke: () => theme("dim"), grid: faint, ticks: { ...faint, size: 3 }, font, ...options };
}

/**
 * A plot that keeps to its parent's width. `paint` gets the canvas inside the axes, and functions
 * from values to its pixels.
 */
function newPlot(parent, paint, options) {
  const holder = parent.appendChild(element("div"));
  const plot = new uPlot({
    width: holder.clientWidth,
    legend: { show: false },
    series: [{}, { paths: () => null, points: { show: false } }],
    cursor: { y: false, points: { show: false }, drag: { x: false }, bind: { dblclick: () => null } },
    hooks: { draw: [(self) => paintInside(self, paint)] },
    ...options,
  }, [[], []], holder);
  plots.set(plot, new ResizeObserver(() => {
    const width = holder.clientWidth;
    if (width && width !== plot.width) plot.setSize({ width, height: plot.height });
  }));
  plots.get(plot).observe(holder);
  return plot;
}

function removePlot(plot) {
  plots.get(plot).disconnect();
  plots.delete(plot);
  plot.root.parentNode.remove();
  plot.destroy();
}

function paintInside(plot, paint) {
  const { ctx, bbox } = plot;
  ctx.save();
  ctx.beginPath();
  ctx.rect(bbox.left, bbox.top, bbox.width, bbox.height);
  ctx.clip();
  ctx.lineWidth = uPlot.pxRatio;
  paint(ctx, (x) => plot.valToPos(x, "x", true), (y) => plot.valToPos(y, "y", true));
  ctx.restore();
}

function repaintPlots() {
  for (const plot of plots.keys()) if (plot.data[0].length) plot.redraw(false, true);
}

const cursorX = (plot, event) => event.clientX - plot.over.getBoundingClientRect().left;
const cursorY = (plot, event) => event.clientY - plot.over.getBoundingClientRect().top;
