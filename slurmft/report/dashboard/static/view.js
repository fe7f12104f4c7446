// What the reader has chosen to see. It lives in the address, so reload, Back and links keep it.
//
//   run       which of several runs the page is about     zoom   FIRST-LAST, in steps
//   incident  the number of the one that is open          log    the curves with a logarithmic scale
//   kind, host, period, search   filters of the incidents  find   a part of a host's name
//   all       the tables that are shown whole             theme  light or dark

let view = new URLSearchParams(location.hash.slice(1));

const viewList = (name) => view.getAll(name);
const viewNumber = (name) => (/^\d+$/.test(view.get(name)) ? Number(view.get(name)) : null);
const shownRun = () => Math.min(viewNumber("run") ?? 0, RUN_NAMES.length - 1);

function viewRange(name) {
  const [, first, last] = /^(\d{1,15})-(\d{1,15})$/.exec(view.get(name))?.map(Number) ?? [];
  return first < last ? [first, last] : null;
}

/** The change that adds a value to one of the view's lists, or takes it out. */
function toggled(name, value) {
  const values = viewList(name);
  return { [name]: values.includes(value) ? values.filter((each) => each !== value) : [...values, value] };
}

/** A value of null or "" removes its name. With `replace`, Back does not stop at this change. */
function setView(changes, { replace = false } = {}) {
  const before = String(view);
  for (const [name, values] of Object.entries(changes)) {
    view.delete(name);
    for (const value of [values].flat().filter(isShown)) view.append(name, value);
  }
  if (String(view) === before) return;
  history[replace ? "replaceState" : "pushState"](null, "", `#${view}`);
  dispatchEvent(new Event("viewchange"));
}

/** Keeps a search box and one name of the view alike. */
function bindSearch(input, name) {
  input.oninput = () => setView({ [name]: input.value }, { replace: view.has(name) });
  const fill = () => input.value === (view.get(name) ?? "") || (input.value = view.get(name) ?? "");
  addEventListener("viewchange", fill);
  fill();
}

addEventListener("popstate", () => {
  view = new URLSearchParams(location.hash.slice(1));
  dispatchEvent(new Event("viewchange"));
});

addEventListener("click", ({ target }) => {
  const source = target.closest("[data-view]");
  const endsSelection = source?.matches("tr") && source.contains(getSelection().anchorNode) && !getSelection().isCollapsed;
  if (!source || endsSelection) return;
  const { scrollTo, ...changes } = JSON.parse(source.dataset.view);
  setView(changes);
  if (scrollTo) {
    byId(scrollTo).scrollIntoView({ block: "start" });
    byId(scrollTo).focus({ preventScroll: true });
  }
});
