// The range of steps that all curves show: by dragging with a mouse or a finger, by buttons, or typed.

const DRAG_PIXELS = 8;
let shownSteps = { range: [0, 1], end: 1 };

function zoomText(first, last) {
  const from = Math.max(0, Math.floor(first));
  return `${from}-${Math.max(from + 2, Math.ceil(last))}`;
}

function zoomAround(first, last) {
  const room = Math.max(50, last - first);
  return zoomText(first - room, last + room);
}

/** Scales the range about its middle, and moves it by a share of its width, within the run. */
function moveZoom(scale, shift) {
  const { range: [first, last], end } = shownSteps;
  const width = (last - first) * scale;
  const from = Math.max(0, Math.min((first + last - width) / 2 + shift * width, end - width));
  setView({ zoom: width >= end ? null : zoomText(from, from + width) });
}

function showZoom(range, end) {
  shownSteps = { range, end };
  const isTyping = document.activeElement?.matches("#zoom input");
  if (!isTyping) [byId("first").value, byId("last").value] = range;
  byId("unzoom").ariaDisabled = String(!viewRange("zoom"));
}

/** A drag across the plot zooms into it, and anything shorter is a click. */
function addDragZoom(plot, onClick) {
  const { over } = plot;
  const at = (event) => Math.max(0, Math.min(cursorX(plot, event), over.clientWidth));
  const select = (left, width) => plot.setSelect({ left, width, top: 0, height: over.clientHeight }, false);
  let start = null;
  over.onpointerdown = (event) => {
    if (event.button !== 0) return;
    over.setPointerCapture(event.pointerId);
    start = at(event);
  };
  over.onpointermove = (event) => start !== null && select(Math.min(start, at(event)), Math.abs(at(event) - start));
  over.onpointercancel = () => {
    start = null;
    select(0, 0);
  };
  over.onpointerup = (event) => {
    if (start === null) return;
    const [left, right] = [Math.min(start, at(event)), Math.max(start, at(event))];
    over.onpointercancel();
    if (right - left < DRAG_PIXELS) return onClick(event);
    hideTip();
    setView({ zoom: zoomText(plot.posToVal(left, "x"), plot.posToVal(right, "x")) });
  };
  over.ondblclick = () => setView({ zoom: null });
}

byId("zoom").onsubmit = (event) => {
  event.preventDefault();
  const typed = [byId("first").valueAsNumber, byId("last").valueAsNumber];
  setView({ zoom: zoomText(Math.min(...typed), Math.max(...typed)) });
};
for (const button of byId("zoom").querySelectorAll("[data-scale]")) {
  button.onclick = () => moveZoom(Number(button.dataset.scale), Number(button.dataset.shift ?? 0));
}
byId("unzoom").onclick = () => setView({ zoom: null });
