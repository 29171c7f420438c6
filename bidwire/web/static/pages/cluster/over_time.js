// What each owner has held, and how many tasks have waited, over time.

import { colourOf } from "../../lib/colours.js";
import { h } from "../../lib/dom.js";
import { clock, day, number, sum } from "../../lib/format.js";
import { isLarge, live, SHARED } from "../../lib/live.js";
import { card, segments, shown } from "../../parts/basics.js";
import { chart } from "../../parts/chart.js";

const SPANS = { "10m": "10 min", "1h": "Hour", "6h": "6 h", "24h": "Day", "7d": "Week" };
const NAMED_OWNERS = 7;

export function overTime(totals, query) {
  const span = SPANS[query.span] ? query.span : isLarge ? "1h" : usualSpan();
  const timeline = live(`/cluster/timeline?span=${span}`, { ...SHARED, every: 3000, series: "timeline" });
  return card(
    "Over time",
    segments("Period", "span", SPANS, span),
    shown(timeline, (data) => charts(data, totals)),
  );
}

/** An hour, unless nothing happened before its last ten minutes. */
function usualSpan() {
  const hour = live("/cluster/timeline?span=1h", { ...SHARED, every: 3000 }).data;
  const isYoung =
    hour &&
    [hour.queued_tasks, ...Object.values(hour.cpus)].every(
      (means) => !sum(means.slice(0, (means.length * 5) / 6)),
    );
  return isYoung ? "10m" : "1h";
}

function charts({ start, step_s, gpus, cpus, queued_tasks }, totals) {
  const points = (values) => values.map((value, at) => [Date.parse(start) + (at + 1) * step_s * 1000, value]);
  const x = (time) => (step_s > 1000 ? `${day(time)} ${clock(time, false)}` : clock(time, false));
  const y = (value) => number(value, value < 100 ? 1 : 0);
  const allocation = (title, byOwner, value) => {
    const owners = Object.keys(byOwner).sort((a, b) => sum(byOwner[b]) - sum(byOwner[a]));
    const others = owners.splice(NAMED_OWNERS);
    const series = owners
      .sort()
      .map((name) => ({ name, colour: colourOf(name), points: points(byOwner[name]) }));
    if (others.length || !owners.length) {
      const rest = queued_tasks.map((_, at) => sum(others, (name) => byOwner[name][at]));
      series.push({ name: others.length ? "others" : "held", colour: "var(--faint)", points: points(rest) });
    }
    return chart({ title, series, x, y, stacked: true, limit: value && { name: "capacity now", value } });
  };
  return h(
    ".charts",
    totals.gpus > 0 && allocation("GPUs held", gpus, totals.gpus),
    allocation("CPUs held", cpus, totals.cpu / 1000),
    chart({
      title: "Tasks waiting",
      series: [{ name: "tasks", colour: "var(--warn)", points: points(queued_tasks) }],
      x,
      y,
      least: 4,
    }),
  );
}
