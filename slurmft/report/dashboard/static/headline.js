// The top of the page, which says whether anyone must act: the state, the open problems, the tiles.

const VERDICTS = { urgent: "Act now", warning: "Act soon", info: "In hand", calm: "No action needed" };
const TAB_SIGNS = { urgent: "🔴 ", warning: "🟠 " };

/** `status --json` has no word for these two states. */
function stateOf({ state, reason, quiet_seconds: quiet }) {
  if (quiet) return "quiet";
  return state === "starting" && reason.includes("waits in the queue") ? "queued" : state;
}

function problemCard({ kind, level, title, summary, advice, evidence, incident }, ...more) {
  return element("article", { className: level, data: { key: kind } },
    element("h2", {}, element("span", { className: "verdict" }, VERDICTS[level]), title),
    summary && element("p", {}, summary),
    evidence && element("pre", { tabIndex: 0, className: "tail" }, element("span", {}, evidence)),
    advice && element("p", { className: "advice" }, ...withCode(advice)),
    ...more,
    isShown(incident) && element("p", {}, link({ incident }, "Open the incident")));
}

/** With no open problem, the news is the last incident, and what became of it. */
function calmCard(state, { reason, incidents, now }) {
  const last = incidents.at(-1);
  const news = last && element("p", {},
    `The last incident was ${duration(now - last.detected_at)} ago: ${last.summary}. ${sentence(story(last))}. `,
    link({ incident: incidents.length - 1 }, last.advice ? "See what to do later" : "Open it"));
  const [title, summary] = state === "running" ? ["Training"] : [sentence(state), sentence(reason)];
  return problemCard({ kind: "calm", level: "calm", title, summary }, news);
}

function showVerdict(state, problems, calm) {
  const name = RUN_NAMES[shownRun()];
  const level = problems[0]?.level ?? "calm";
  const open = problems.map(({ title }) => title).join(", ");
  document.title = `${TAB_SIGNS[level] ?? ""}${open || sentence(state)} · ${name}`;
  patch(byId("name"), name);
  patch(byId("state"), state);
  byId("state").className = level === "calm" && !["running", "completed"].includes(state) ? "info" : level;
  patch(byId("attention"), ...problems.map((problem) => problemCard(problem)), !problems.length && calm);
}

function showHeadline(run) {
  document.body.classList.remove("stale");
  showVerdict(stateOf(run), run.attention, calmCard(stateOf(run), run));
  patch(byId("updated"), `${run.job_id ? `Job ${run.job_id} · ` : ""}${SAVED ? "Saved" : "Updated"} ${moment(run.now)}`);
}

/** A page that has lost its server must not go on saying that the run is running. */
function showOutOfDate(why) {
  document.body.classList.add("stale");
  showVerdict("unknown", [{
    kind: "stale",
    level: "warning",
    title: "This page is out of date",
    summary: why,
    advice: "It keeps trying. Check that `slurmft dashboard` and its tunnel are up, or use `slurmft status`.",
  }]);
}

function showRuns() {
  byId("runs").hidden = RUN_NAMES.length < 2;
  patch(byId("runs"), ...RUN_NAMES.map((name, index) => Object.assign(
    link({ run: index || null, ...NO_FILTERS, incident: null }, swatch(index ? runColour(index) : "var(--line)"), name),
    { className: "", ariaPressed: String(index === shownRun()) })));
}

function tile(title, figure, details, level = "") {
  return element("section", { className: level }, small(title), element("b", {}, figure), ...details.filter(Boolean).map((text) => small(text)));
}

function showTiles(run) {
  const { goodput, incidents, now, progress_known: known } = run;
  const level = (...kinds) => run.attention.find(({ kind }) => kinds.includes(kind))?.level;
  const count = (state) => whole(run.hosts.filter((host) => host.state === state).length);
  const lost = (some) => cost(sum(some.map((incident) => incident.lost_seconds)), run);
  const recent = incidents.filter((incident) => now - incident.detected_at < 86400);
  const [checkpoint] = run.checkpoints;
  const age = (found) => duration(now - found.created_at);
  const tiers = Object.entries(run.snapshots ?? {}).filter(([, found]) => found);
  const stepTime = run.step_seconds && `${Number(run.step_seconds.toPrecision(3))} s`;
  const tokens = run.tokens_per_second && short(Math.round(run.tokens_per_second));
  const hosts = run.holds_hosts ? [`${count("active")} active`, `${count("spare")} spare, `] : ["none in use", ""];
  patch(byId("tiles"),
    tile("Step", known ? whole(run.step) : "unknown", [
      run.total_steps && `of ${whole(run.total_steps)} (${percent(Math.floor(1000 * run.step / run.total_steps) / 1000)})`,
      run.eta_seconds && `ends in ${duration(run.eta_seconds)}`, run.eta_seconds && moment(now + run.eta_seconds, MINUTE),
    ]),
    tile("Loss", run.loss ?? "none", [run.loss && "at the newest step"], /nan|inf/.test(run.loss) ? "urgent" : level("spikes")),
    tile(tokens ? "Tokens per second" : "Step time", tokens || stepTime || "unknown", [
      tokens && `${stepTime} a step`, run.utilization && `${percent(run.utilization)} FLOPs utilization`,
    ]),
    tile("Goodput", goodput.wall_seconds ? percent(goodput.fraction) : "none yet", goodput.wall_seconds ? [
      `of ${duration(goodput.wall_seconds)}`,
      known ? `${duration(goodput.wall_seconds - goodput.seconds.useful)} not useful` : "lost work is not counted",
    ] : []),
    tile("Incidents in 24 h", whole(recent.length), [
      recent.length && lost(recent), recent.length < incidents.length && `${whole(incidents.length)} in all, ${lost(incidents)}`,
    ]),
    tile("Hosts", hosts[0], [`${hosts[1]}${count("cordoned")} cordoned`], level("spares", "shrunk", "hosts")),
    tile("Checkpoint's age", checkpoint ? age(checkpoint) : "none yet", [
      checkpoint && `step ${whole(checkpoint.step)}`, ...tiers.map(([tier, found]) => `${tier === "peer" ? "on peers" : "in memory"}: ${age(found)}`),
    ], level("storage", "checkpoint")));
}
