// Making and updating elements. Text from the run only ever becomes text nodes.

const byId = (id) => document.getElementById(id);

/** `data` and `style` are objects. A child that is false, null or undefined is left out. */
function element(tag, { data = {}, style = {}, ...properties } = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  Object.assign(made.dataset, data);
  Object.assign(made.style, style);
  made.append(...children.filter(isShown));
  return made;
}

const isShown = (child) => Boolean(child) || child === 0;
const small = (...children) => element("small", {}, ...children);

/** Advice marks its commands with backticks. */
const withCode = (text) => text.split("`").map((part, i) => (i % 2 ? element("code", {}, part) : part));

/**
 * Makes the parent's children like these, and touches only what differs. So focus, selection and
 * scrolling outlast an update. A child with `data-key` is followed wherever it moves.
 */
function patch(parent, ...children) {
  const wanted = children.filter(isShown).map((child) => (child instanceof Node ? child : new Text(child)));
  const keyOf = (node) => node.dataset?.key;
  const keys = new Set(wanted.map(keyOf));
  const keyed = new Map();
  for (const old of [...parent.childNodes].filter((node) => keyOf(node) !== undefined)) {
    if (keys.has(keyOf(old))) keyed.set(keyOf(old), old);
    else old.remove();
  }
  const focused = document.activeElement;
  let next = parent.firstChild;
  for (const fresh of wanted) {
    const isAlike = next && keyOf(next) === undefined && next.nodeName === fresh.nodeName;
    const old = keyOf(fresh) === undefined ? isAlike && next : keyed.get(keyOf(fresh));
    if (old) update(old, fresh);
    if (old && old === next) next = next.nextSibling;
    else parent.insertBefore(old || fresh, next);
  }
  while (next?.nextSibling) next.nextSibling.remove();
  next?.remove();
  if (focused?.isConnected && focused !== document.activeElement) focused.focus({ preventScroll: true });
}

function update(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old instanceof Text) return old.replaceData(0, old.length, fresh.data);
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue; // The reader opens details.
    if (name === "style") old.style.cssText = fresh.style.cssText; // The page's policy bars the attribute.
    else if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  patch(old, ...fresh.childNodes);
}

/** Skips a costly `draw` while its arguments stay the same. */
function onChange(draw) {
  let last;
  return (...data) => {
    const next = JSON.stringify(data);
    if (next !== last) draw(...data);
    last = next;
  };
}

/** A button that changes the view. See view.js. */
const link = (changes, ...children) =>
  element("button", { className: "link", data: { view: JSON.stringify(changes) } }, ...children);

/**
 * `columns` are [title, class]. Each row has `cells` and a `key`. With `opens`, a click on it makes
 * those changes to the view, and its first cell is a button for the keyboard.
 */
function table(columns, rows, empty = "None.") {
  if (!rows.length) return element("p", { className: "hint" }, empty);
  const line = (tag, cells, data) => element("tr", { data },
    ...cells.map((cell, i) => element(tag, { className: columns[i][1] ?? "" }, ...[cell].flat())));
  const lines = rows.map(({ key, opens, cells: [first, ...rest] }) => (opens
    ? line("td", [link(opens, first), ...rest], { key, view: JSON.stringify(opens) })
    : line("td", [first, ...rest], { key })));
  return element("table", {}, line("th", columns.map(([title]) => title), {}), ...lines);
}

/** A table of the first few items, which says how many there are, and can show them all. */
function showPaged(id, few, items, columns, toRow, empty) {
  const isWhole = viewList("all").includes(id);
  const shown = isWhole ? items : items.slice(0, few);
  const footer = items.length > few && element("p", { className: "hint more", data: { key: "more" } },
    `Showing ${whole(shown.length)} of ${whole(items.length)}. `,
    link(toggled("all", id), isWhole ? "Show fewer" : "Show all"));
  patch(byId(id), table(columns, shown.map(toRow), empty), footer);
}

function showTip(event, lines) {
  const tip = byId("tip");
  tip.hidden = !lines.length;
  tip.replaceChildren(...lines.map((line) => element("div", {}, line)));
  const left = event.clientX + 14 + tip.offsetWidth < innerWidth ? 14 : -14 - tip.offsetWidth;
  tip.style.left = `${Math.max(0, event.clientX + left)}px`;
  tip.style.top = `${Math.min(event.clientY + 14, innerHeight - tip.offsetHeight)}px`;
}

const hideTip = () => (byId("tip").hidden = true);

/** A finger's tip stays until the next touch or scroll. */
function addTip(target, linesAt) {
  for (const name of ["pointermove", "pointerdown"]) target.addEventListener(name, (event) => showTip(event, linesAt(event)));
  target.addEventListener("pointerleave", (event) => event.pointerType === "mouse" && hideTip());
}

for (const name of ["scroll", "pointerdown"]) addEventListener(name, hideTip, { capture: true });
