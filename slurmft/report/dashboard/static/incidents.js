// Incidents: the list and its filters, how many of each kind there were, and each one's details.

const NO_FILTERS = { kind: null, host: null, period: null, search: null };
const dialog = byId("incident");
let evidence = {}; // what has been fetched for the open incident

const only = (filter) => ({ ...NO_FILTERS, ...filter, scrollTo: "incident-list" });
const cost = (seconds, run) => `${duration(seconds)} ${run.progress_known ? "lost" : "down"}`;
const stepsOf = ({ actions, outcome }) => [...new Set([...actions, outcome])];
const story = (incident) => stepsOf(incident).join("; ");

function filteredIncidents({ incidents }) {
  const [kind, host, period] = [view.get("kind"), view.get("host"), viewRange("period")];
  const search = (view.get("search") ?? "").trim().toLowerCase();
  const text = (each) => [words(each.kind), each.summary, ...each.hosts, ...each.suspects, story(each)].join("\n").toLowerCase();
  return incidents.map((incident, number) => ({ ...incident, number })).filter((each) =>
    (!kind || each.kind === kind)
    && (!host || each.hosts.includes(host))
    && (!period || (each.detected_at >= period[0] && each.detected_at < period[1]))
    && (!search || text(each).includes(search)));
}

function showFilters() {
  const labels = {
    kind: view.has("kind") && words(view.get("kind")),
    host: view.get("host"),
    period: viewRange("period")?.map((edge) => moment(edge, MINUTE)).join(" to "),
  };
  patch(byId("filters"), ...Object.entries(labels).filter(([, label]) => label).map(([name, label]) =>
    Object.assign(link({ [name]: null }, `Only ${label} ✕`), { className: "chip", title: "Remove this filter" })));
}

function showIncidents(run) {
  const columns = [["When", "when"], ["Step", "number step"], ["Kind", "kind"], ["What happened, and what was done", "text"], ["Lost", "number lost"]];
  showFilters();
  showPaged("incidents", 12, filteredIncidents(run).reverse(), columns, (incident) => ({
    key: incident.number,
    cells: [moment(incident.detected_at), run.progress_known ? whole(incident.step) : "", labelled(incident.kind),
      [incident.summary, small(sentence(story(incident)))], duration(incident.lost_seconds)],
    opens: { incident: incident.number },
  }), run.incidents.length ? "No incident matches." : "There has been none.");
  byId("incident-totals").hidden = !run.incidents.length;
  for (const [name, label] of [["kind", labelled], ["host", String]]) {
    showPaged(`by-${name}`, 8, run.lost_time[`by_${name}`], [[sentence(name), "text"], ["Incidents", "number"], ["Lost", "number"]],
      (row) => ({ key: row[name], cells: [label(row[name]), whole(row.incidents), duration(row.seconds)], opens: only({ [name]: row[name] }) }));
  }
  showFrequency(run);
}

const incidentBars = new Bars(byId("frequency"), {
  tick: whole,
  increments: WHOLE_TICKS,
  describe: (count, kind) => `${words(kind)}: ${count}`,
  open: (from, to) => setView({ ...NO_FILTERS, period: `${from}-${to}` }),
});

function showFrequency({ incidents, periods, now }) {
  const times = [...incidents.map((incident) => incident.detected_at), ...(periods?.edges ?? [now])];
  const [began, ended] = [Math.min(...times), Math.max(...times)];
  const units = [["day", "Date", 2 * 86400], ["hour", "Hours", 2 * 3600], ["minute", "Minutes", -1]];
  const [unit, field] = units.find(([, , least]) => ended - began > least);
  const date = new Date(began * 1000);
  date.setSeconds(0, 0);
  if (unit !== "minute") date.setMinutes(0);
  if (unit === "day") date.setHours(0);
  const edges = [date / 1000];
  while (edges.at(-1) <= ended) edges.push(date[`set${field}`](date[`get${field}`]() + 1) / 1000);
  const counts = new Map();
  for (const { kind, detected_at: at } of incidents) {
    if (!counts.has(kind)) counts.set(kind, edges.slice(1).map(() => 0));
    counts.get(kind)[edges.findLastIndex((edge) => edge <= at)] += 1;
  }
  patch(byId("frequency").firstChild, `Incidents per ${unit}, by root cause`);
  incidentBars.show(edges, [...counts], 1.1 * Math.max(1, tallest([...counts])));
}

function phaseTable(phases) {
  const total = sum(Object.values(phases)) || 1;
  let before = 0;
  return table([["Phase"], ["Took", "number"], ["", "text"]], Object.entries(phases).map(([name, seconds]) => {
    const style = { marginLeft: percent(0.99 * before / total), width: percent(0.99 * seconds / total) };
    before += seconds;
    return { key: name, cells: [words(name), duration(seconds), element("div", { className: "phase", style })] };
  }));
}

function factTable(incident, run) {
  const hostLinks = (hosts) => hosts.length && [
    ...hosts.slice(0, 16).flatMap((host) => [link({ ...only({ host }), incident: null }, host), " "]),
    hosts.length > 16 && `and ${whole(hosts.length - 16)} more`,
  ];
  const facts = {
    Detected: moment(incident.detected_at) + (run.progress_known ? `, after step ${whole(incident.step)}` : ""),
    Cost: cost(incident.lost_seconds, run) + (incident.recovered_at === null ? " so far" : ""),
    Hosts: hostLinks(incident.hosts),
    Ranks: some(incident.ranks),
    Suspects: some(incident.suspects),
    "Skipped samples": some(incident.skipped_samples.map(({ path, token_offset: at }) => `${path} at token ${whole(at)}`)),
  };
  return element("table", {}, ...Object.entries(facts).filter(([, value]) => value).map(([name, value]) =>
    element("tr", { data: { key: name } }, element("th", {}, name), element("td", { className: "text" }, ...[value].flat()))));
}

/** The style of a tail keeps it scrolled to its end. */
function logSections({ evidence: text, logs = [] }) {
  const line = ([at, text]) => element("span", {}, at !== null && element("time", {}, `${timeOfDay(at)} `), `${text}\n`);
  const section = (title, lines) => element("div", { data: { key: title } },
    element("h3", {}, title), element("pre", { tabIndex: 0, className: "tail" }, element("span", {}, ...lines)));
  const zone = (lines) => (lines.at(-1)[0] === null ? "" : `, in ${zoneAt(lines.at(-1)[0])}`);
  return [text && section("Evidence", [text]), ...logs.map(({ title, lines }) => section(title + zone(lines), lines.map(line)))];
}

/** Asks again whenever the incident has changed, since its evidence and logs may have too. */
async function fetchEvidence(number, incident, run) {
  const about = `${shownRun()} ${run.identity} ${number}`;
  const version = JSON.stringify([about, incident.summary, incident.outcome, incident.phases, run.state]);
  if (evidence.version === version) return;
  const asked = (evidence = { ...(evidence.about === about && evidence), about, version });
  const failed = (error) => ({ evidence: `It could not be fetched: ${error.message}`, version: null });
  Object.assign(asked, await ask("evidence", { run: shownRun(), incident: number }).catch(failed));
  if (evidence === asked && asked.version) dispatchEvent(new Event("viewchange"));
}

function showOpenIncident(run) {
  const number = viewNumber("incident");
  const incident = run.incidents[number];
  if (!incident) return dialog.close();
  const shown = evidence.about === `${shownRun()} ${run.identity} ${number}` ? evidence : {};
  fetchEvidence(number, incident, run);
  const block = (key, title, ...children) => element("div", { data: { key } }, element("h3", {}, title), ...children);
  const first = Math.min(incident.step, incident.resumed_step ?? Infinity);
  patch(byId("details"),
    element("h2", { id: "incident-title" }, labelled(incident.kind, sentence(words(incident.kind)))),
    element("p", {}, incident.summary),
    element("div", { className: "pair" },
      block("actions", "What the run did", element("ol", {}, ...stepsOf(incident).map((text) => element("li", {}, sentence(text))))),
      block("advice", "What you should do", element("p", {}, ...withCode(incident.advice ?? "Nothing is needed.")))),
    factTable(incident, run),
    run.progress_known && element("p", {}, link({ incident: null, zoom: zoomAround(first, incident.step), scrollTo: "training" }, "Show on the curves")),
    ...logSections(shown),
    Object.keys(incident.phases).length > 0 && block("phases", "The recovery's time", phaseTable(incident.phases)));
  hideTip();
  if (!dialog.open) dialog.showModal();
}

bindSearch(byId("search"), "search");
byId("close").onclick = () => setView({ incident: null });
dialog.oncancel = () => setView({ incident: null });
dialog.onclick = ({ target }) => target === dialog && setView({ incident: null }); // on the backdrop
