// Numbers, times and names as words, and the colour of each cause and kind.

const sum = (numbers) => numbers.reduce((total, each) => total + each, 0);
const WHOLE = new Intl.NumberFormat("en-US", { maximumFractionDigits: 0 });
const COMPACT = new Intl.NumberFormat("en-US", { notation: "compact", maximumSignificantDigits: 4 });
const PLAIN = new Intl.NumberFormat("en-US", { maximumSignificantDigits: 5 });
const TO_THE_MINUTE = { day: "numeric", month: "short", hour: "2-digit", minute: "2-digit", timeZoneName: "short" };
const MINUTE = new Intl.DateTimeFormat("en-GB", TO_THE_MINUTE);
const MOMENT = new Intl.DateTimeFormat("en-GB", { ...TO_THE_MINUTE, second: "2-digit" });
const NAMES = new Map([["nan", "NaN"], ["sdc", "silent corruption"]]);

const whole = (number) => WHOLE.format(number);
const percent = (fraction, digits = 1) => `${(100 * fraction).toFixed(digits)}%`;
const words = (name) => NAMES.get(name) ?? name.replaceAll("_", " ");
const dateOf = (seconds) => new Date(Math.max(0, Math.min(seconds * 1000, 8e15)));
const moment = (seconds, form = MOMENT) => form.format(dateOf(seconds));
const timeOfDay = (seconds) => dateOf(seconds).toTimeString().slice(0, 8);
const zoneAt = (seconds) => MINUTE.formatToParts(dateOf(seconds)).find(({ type }) => type === "timeZoneName").value;
const sentence = (text) => text.charAt(0).toUpperCase() + text.slice(1);
const some = (names, most = 16) =>
  names.slice(0, most).join(", ") + (names.length > most ? ` and ${whole(names.length - most)} more` : "");

function short(number) {
  const size = Math.abs(number);
  if (size && (size < 0.001 || size >= 1e15)) return number.toExponential(4).replace(/\.?0+e/, "e");
  return size >= 10000 ? COMPACT.format(number) : PLAIN.format(number);
}

function duration(seconds) {
  for (const [unit, size] of [["d", 86400], ["h", 3600], ["min", 60]]) {
    if (seconds >= 2 * size) return `${(seconds / size).toFixed(1)} ${unit}`;
  }
  return `${Math.max(0, seconds).toFixed(seconds < 10 ? 2 : 1)} s`;
}

const theme = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const COLOURS = new Map(Object.entries({
  startup: "#8d99ae", checkpoint_stall: "#3b82f6", lost_work: "#e5484d", detection: "#f59e0b",
  restart: "#9b5de5", shutdown: "#5c677d", downtime: "#a8324a", queue_wait: "#14a9b8",
  straggler_drag: "#a3b518", data_wait: "#b07d4f", audits: "#ec6fb5", validation: "#2f9e6e",
  worker_exit: "#f2801e", host_lost: "#e5484d", hang: "#9b5de5", straggler: "#d9b310",
  hardware: "#b07d4f", nan: "#ec6fb5", loss_spike: "#2f9e6e", sdc: "#a8324a",
  preemption: "#14a9b8", storage: "#3b82f6", operator: "#8d99ae",
}));
const RUN_COLOURS = ["#e8790c", "#17a36b", "#b455d6", "#12a5b8", "#d9a400", "#e0559a", "#8a6d4b"];

function colourOf(name) {
  if (name === "useful") return theme("calm");
  const hue = sum([...name].map((letter) => 47 * letter.charCodeAt(0))) % 360;
  return COLOURS.get(name) ?? `hsl(${hue} 45% 55%)`;
}

const runColour = (index) => (index ? RUN_COLOURS[index - 1] : theme("line"));
const swatch = (background) => element("span", { className: "swatch", style: { background } });
const labelled = (name, text = words(name)) =>
  element("span", {}, swatch(name === "useful" ? "var(--calm)" : colourOf(name)), text);
