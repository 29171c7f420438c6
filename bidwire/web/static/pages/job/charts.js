// An attempt's metrics and measured use over time. A sweep's first tasks are drawn together.

import { url } from "../../lib/api.js";
import { colour } from "../../lib/colours.js";
import { h } from "../../lib/dom.js";
import { duration, measure, milli, number, plural, size } from "../../lib/format.js";
import { live } from "../../lib/live.js";
import { here } from "../../lib/router.js";
import { card, empty, prose, shown } from "../../parts/basics.js";
import { chart } from "../../parts/chart.js";
import { asText } from "../../parts/job_form.js";
import { taskCount } from "../../parts/progress.js";
import { notRun, picked, picker } from "./picker.js";

const COMPARED = 8;

export function chartsTab({ job, task, query }) {
  const { attempt, place } = picked(task, query);
  const seriesOf = (where, hasEnded) =>
    live(url(`/jobs/${job.id}/series`, where), { every: hasEnded ? 30_000 : 2000 });
  if (!attempt) return card("Charts", picker(job, task, query), notRun(task));
  const own = seriesOf(place, attempt.ended_at);
  const count = taskCount(job.counts);
  let runs = [{ name: `task ${task.index}`, data: own.data }];
  if (count > 1 && !query.task) {
    const tasks = live(`/jobs/${job.id}?limit=${COMPARED}`, { every: 3000 }).data?.tasks ?? [];
    runs = tasks
      .filter((each) => each.attempts.length)
      .map((each) => ({
        name: asText(each.parameters).slice(0, 40) || `task ${each.index}`,
        data: seriesOf(picked(each, {}).place, each.attempts.at(-1).ended_at).data,
      }));
  }
  const which = query.task
    ? h("a", { href: here({ task: null, attempt: null }) }, "Compare tasks")
    : h("span.soft", count > COMPARED ? `The first ${COMPARED} tasks` : "All tasks");
  return [
    card(
      "Metrics",
      count > 1 && which,
      shown(own, () => metrics(runs)),
    ),
    card(
      "Use",
      picker(job, task, query),
      shown(own, (data) => use(data, job.spec.resources ?? {}, attempt)),
    ),
  ];
}

function metrics(runs) {
  const names = [...new Set(runs.flatMap((run) => Object.keys(run.data?.metrics ?? {})))].filter(
    (name) => name !== "step",
  );
  if (!names.length)
    return empty(
      "No metrics",
      prose('A task can append lines such as `{"step": 3, "loss": 0.4}` to the file `$BIDWIRE_METRICS`.'),
    );
  const skipped = runs.reduce((total, run) => total + (run.data?.skipped_lines ?? 0), 0);
  const draw = (title) => {
    const found = runs.map((run) =>
      Object.hasOwn(run.data?.metrics ?? {}, title) ? run.data.metrics[title] : [],
    );
    const byStep = found.flat().every((point) => point.step !== null);
    const series = found.map((all, at) => ({
      name: runs[at].name,
      colour: colour(at),
      points: all
        .filter((point) => point.value !== null)
        .map((point) => [
          byStep ? point.step : (Date.parse(point.time) - Date.parse(all[0].time)) / 1000,
          point.value,
        ]),
    }));
    return chart({
      title,
      series,
      x: byStep ? (step) => `step ${number(step, step < 100 ? 1 : 0)}` : duration,
      y: measure,
      fromZero: false,
    });
  };
  return [
    h(".charts", names.map(draw)),
    skipped > 0 && h("footer.pager", h("span", `Could not read ${plural(skipped, "line")}.`)),
  ];
}

function use({ use: points }, asked, attempt) {
  if (!points.length)
    return empty(
      "No samples",
      attempt.ended_at ? "It ended before its use was first sampled." : "The first come after some seconds.",
    );
  const start = Date.parse(attempt.started_at ?? points[0].time);
  const draw = (title, key, y, value, options) => {
    const found = points
      .filter((point) => point[key] !== null)
      .map((point) => [(Date.parse(point.time) - start) / 1000, point[key]]);
    const series = [{ name: "used", colour: colour(0), points: found }];
    return (
      found.length > 0 &&
      chart({ title, series, x: duration, y, limit: value && { name: "asked for", value }, ...options })
    );
  };
  const bytes = (key, least) => ({
    unit: 1024 ** Math.floor(Math.log2(Math.max(least ?? 1, ...points.map((point) => point[key]), 1)) / 10),
  });
  return h(
    ".charts",
    draw("CPUs", "cpu_milli", milli, asked.cpu_milli ?? 1000),
    draw("Memory", "memory_bytes", size, asked.memory_bytes, bytes("memory_bytes", asked.memory_bytes)),
    draw("GPU", "gpu_percent", (value) => `${number(value, 0)}%`, 0, { least: 100 }),
    draw(
      "GPU memory",
      "gpu_memory_bytes",
      size,
      asked.gpu_memory_bytes,
      bytes("gpu_memory_bytes", asked.gpu_memory_bytes),
    ),
  );
}
