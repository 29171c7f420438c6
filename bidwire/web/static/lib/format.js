// Numbers, sizes and times for people.

const formats = [0, 1, 2, 3].map((digits) => new Intl.NumberFormat("en", { maximumFractionDigits: digits }));

export const number = (value, digits = 2) =>
  formats[digits].format(Math.abs(value) < 0.5 / 10 ** digits ? 0 : value);
export const milli = (value) => number(value / 1000, Math.abs(value) >= 100_000 ? 0 : 2);
export const percent = (part) => `${number(100 * part, 0)}%`;
export const plural = (count, word) => `${number(count)} ${word}${count === 1 ? "" : "s"}`;
export const sum = (items, of = (item) => item) => items.reduce((total, item) => total + of(item), 0);
export const shortId = (id) => id.slice(0, 8);
export const jobName = (job) => job.name || shortId(job.id);
export const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);

/** A task's metric, which may be of any magnitude. JSON has null for NaN. */
export function measure(value) {
  if (value === null) return "NaN";
  const size = Math.abs(value);
  if (size && (size < 1e-4 || size >= 1e9)) return value.toExponential(2);
  return size >= 1000 ? number(value, 0) : String(Number(value.toPrecision(4)));
}

export function size(bytes) {
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), 5);
  const value = bytes / 1024 ** power;
  return `${number(value, value < 100 ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB", "PiB"][power]}`;
}

export function duration(seconds) {
  const whole = Math.floor(Math.max(seconds, 0));
  if (seconds < 10) return `${number(Math.max(seconds, 0), 1)}s`;
  if (whole < 60) return `${whole}s`;
  const [large, small, names] =
    whole < 3600 ? [60, 1, "ms"] : whole < 86400 ? [3600, 60, "hm"] : [86400, 3600, "dh"];
  const rest = Math.floor((whole % large) / small);
  return `${Math.floor(whole / large)}${names[0]}${rest ? ` ${rest}${names[1]}` : ""}`;
}

export const between = (start, end) =>
  duration(((end ? new Date(end) : Date.now()) - new Date(start)) / 1000);

export function ago(time) {
  const seconds = (Date.now() - new Date(time)) / 1000;
  return seconds < 10 ? "just now" : `${duration(seconds).split(" ")[0]} ago`;
}

export const clock = (time, seconds = true) =>
  new Date(time).toLocaleTimeString("en-GB", { timeStyle: seconds ? "medium" : "short" });
export const day = (time) => new Date(time).toLocaleDateString("en-GB", { day: "numeric", month: "short" });
export const moment = (time) => `${day(time)} ${clock(time)}`;

/** The start of a period such as "24h", to the minute, so that it names the same request for a while. */
export function since(period) {
  const seconds = parseInt(period) * { h: 3600, d: 86400 }[period?.at(-1)];
  return seconds ? new Date(Math.floor(Date.now() / 60_000) * 60_000 - seconds * 1000).toISOString() : null;
}

export const shellWord = (word) =>
  /^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`;
