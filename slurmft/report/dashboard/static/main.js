// Draws the page from the newest overview and the view, and keeps the overview fresh.

const REFRESH_MS = 2000;
const HIDDEN_REFRESH_MS = 15000; // A tab that nobody looks at needs only its title.
const LATE_MS = 8000;
const prefersDark = matchMedia("(prefers-color-scheme: dark)");
const overviews = []; // the newest of each run
let loaded = { run: shownRun(), zoom: view.get("zoom") };
let pendingCurves = null;
let wake = () => {};

function draw() {
  const run = overviews[shownRun()];
  showRuns();
  if (!run) return;
  byId("main").hidden = false;
  for (const part of document.querySelectorAll(".begun")) part.hidden = !run.hosts.length;
  showTiles(run);
  showCurves(run);
  showIncidents(run);
  showHosts(run);
  byId("ages").hidden = run.simulated || !run.progress_known; // A simulation passes over most checkpoints.
  showPeriods(run.periods);
  showCauses(run);
  showNotes(run);
  showOpenIncident(run);
  patch(byId("zone"), `Times are in ${zoneAt(run.now)}.`);
}

function showTheme() {
  const isDark = view.has("theme") ? view.get("theme") === "dark" : prefersDark.matches;
  if (isDark === document.documentElement.classList.contains("dark")) return;
  document.documentElement.classList.toggle("dark", isDark);
  repaintPlots();
}

async function refreshCurves() {
  const loading = (pendingCurves = loadCurves());
  await loading;
  if (pendingCurves === loading) pendingCurves = null;
  if (overviews[shownRun()]) showCurves(overviews[shownRun()]);
}

async function refresh() {
  const index = shownRun();
  const isWatched = !document.hidden || !overviews[index];
  const curves = isWatched && !pendingCurves && refreshCurves();
  const [before, run] = [overviews[index], await ask("overview", { run: index })];
  overviews[index] = run;
  if (RUN_NAMES.length === 1) RUN_NAMES[0] = run.title; // A queued job has only its number.
  if (index !== shownRun()) return;
  if (before?.identity && before.identity !== run.identity) {
    patch(byId("notice"), `A new run took this directory's place at ${moment(run.now)}, and is shown here.`);
    setView({ ...NO_FILTERS, incident: null, zoom: null }, { replace: true });
  }
  showHeadline(run);
  if (isWatched) draw();
  Promise.resolve(curves).then(() => requestAnimationFrame(() => setTimeout(() => (document.body.dataset.drawn = ""))));
}

async function keepFresh() {
  for (;;) {
    const index = shownRun();
    const late = setTimeout(showOutOfDate, LATE_MS, `The server has not answered for ${LATE_MS / 1000} s.`);
    await refresh().catch((error) => showOutOfDate(`The last update failed: ${error.message}`));
    clearTimeout(late);
    if (index !== shownRun()) continue;
    await new Promise((resolve) => {
      wake = resolve;
      if (!SAVED) setTimeout(resolve, document.hidden ? HIDDEN_REFRESH_MS : REFRESH_MS);
    });
  }
}

addEventListener("viewchange", () => {
  const before = loaded;
  loaded = { run: shownRun(), zoom: view.get("zoom") };
  if (loaded.run !== before.run) wake();
  if (loaded.zoom !== before.zoom) refreshCurves();
  showTheme();
  draw();
});
document.addEventListener("visibilitychange", () => document.hidden || wake());
prefersDark.onchange = showTheme;
byId("theme").onclick = () => setView({ theme: document.documentElement.classList.contains("dark") ? "light" : "dark" }, { replace: true });
showTheme();
keepFresh();
