// The hosts: a cell for each, coloured by the incidents that name it, and a list to search.

const NAMED_HOSTS = 48;
const CONDITIONS = {
  healthy: "no incident", once: "one incident", repeated: "several", slow: "slow", spare: "spare", out: "cordoned",
};
const NAME_ORDER = new Intl.Collator("en", { numeric: true });
let hostsById = new Map();

/** The run's hosts, and those that incidents name but a requeue has since left behind. */
function gatherHosts({ hosts, incidents, holds_hosts: holdsHosts }) {
  const found = new Map(hosts.map(({ id, state, reason }) =>
    [id, { id, reason, state: holdsHosts || state === "cordoned" ? state : "released", kinds: [], newest: -1 }]));
  incidents.forEach(({ hosts: named, kind }, number) => named.forEach((id) => {
    if (!found.has(id)) found.set(id, { id, reason: "", state: "left the run", kinds: [], hasLeft: true });
    found.get(id).kinds.push(kind);
    found.get(id).newest = number;
  }));
  return found;
}

function conditions({ kinds, state }) {
  const record = kinds.length > 1 ? "repeated" : kinds[0] === "straggler" ? "slow" : kinds.length ? "once" : "healthy";
  return [record, state === "spare" && "spare", state === "cordoned" && "out"].filter(Boolean);
}

function hostRecord({ kinds }) {
  const times = (kind) => kinds.filter((each) => each === kind).length;
  return [...new Set(kinds)].map((kind) => words(kind) + (times(kind) > 1 ? ` ×${times(kind)}` : "")).join(", ");
}

const hostLines = (host) => [`${host.id}: ${host.state}`, host.state === "cordoned" && host.reason, hostRecord(host) || "no incident"].filter(Boolean);

const showHostMap = onChange((unordered, wanted) => {
  const hosts = unordered.toSorted((a, b) => NAME_ORDER.compare(a.id, b.id));
  const isNamed = hosts.length <= NAMED_HOSTS;
  const counts = new Map();
  const cells = hosts.map((host) => {
    const found = conditions(host);
    for (const condition of found) counts.set(condition, (counts.get(condition) ?? 0) + 1);
    const className = `host ${found.join(" ")}${host.id.toLowerCase().includes(wanted) ? "" : " faint"}`;
    const data = { key: host.id, view: JSON.stringify(only({ host: host.id })) };
    // Thousands of buttons would be a trap for the keyboard, which has the search instead.
    return element(isNamed ? "button" : "i", { className, data }, isNamed && host.id);
  });
  byId("hosts").className = isNamed ? "named" : "";
  patch(byId("hosts"), ...cells);
  patch(byId("host-legend"), ...Object.entries(CONDITIONS).filter(([condition]) => counts.has(condition)).map(([condition, text]) =>
    element("span", {}, element("span", { className: `swatch host ${condition}` }), `${text} (${whole(counts.get(condition))})`)));
});

function showHosts(run) {
  hostsById = gatherHosts(run);
  const [hosts, wanted] = [[...hostsById.values()], (view.get("find") ?? "").trim().toLowerCase()];
  showHostMap(hosts.filter((host) => !host.hasLeft), wanted);
  const isNotable = (host) => host.state === "cordoned" || host.kinds.length > (hosts.length > NAMED_HOSTS ? 1 : 0);
  const listed = wanted
    ? hosts.filter((host) => host.id.toLowerCase().includes(wanted)).sort((a, b) => NAME_ORDER.compare(a.id, b.id))
    : hosts.filter(isNotable).sort((a, b) => (b.state === "cordoned") - (a.state === "cordoned") || b.newest - a.newest);
  const meaning = hosts.length > NAMED_HOSTS ? "cordoned, or with several incidents" : "cordoned, or with an incident";
  patch(byId("suspects-title"), wanted ? "Hosts that match" : "Hosts to look at ", !wanted && small(meaning));
  showPaged("suspects", 8, listed, [["Host", "name"], ["State"], ["Incidents, and the newest", "text"]], (host) => ({
    key: host.id,
    cells: [host.id, host.state, [hostRecord(host) || "none", small(run.incidents[host.newest]?.summary ?? host.reason)]],
    opens: only({ host: host.id }),
  }), wanted ? "No host has such a name." : "None.");
  const chosen = hostsById.get(view.get("host"));
  patch(byId("chosen-host"), chosen && hostLines(chosen).join(" · "));
}

function showNotes({ notes }) {
  byId("notes").parentNode.hidden = !notes.length;
  patch(byId("notes"), ...notes.map(({ hosts, summary, evidence: text }) => element("details", { data: { key: summary } },
    element("summary", {}, [some(hosts.filter(Boolean)), summary].filter(Boolean).join(": ")), element("pre", {}, text))));
}

bindSearch(byId("find"), "find");
addTip(byId("hosts"), ({ target }) => (hostsById.has(target.dataset.key) ? hostLines(hostsById.get(target.dataset.key)) : []));
