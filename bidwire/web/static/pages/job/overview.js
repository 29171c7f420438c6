// A job's tasks, which for a sweep are a table of parameters and metrics, and one task's attempts.

import { url } from "../../lib/api.js";
import { h } from "../../lib/dom.js";
import { between, capital, duration, measure, milli, number, size, sum } from "../../lib/format.js";
import { live } from "../../lib/live.js";
import { here, jobUrl } from "../../lib/router.js";
import { card, nodeLink, none, pager, prose, shown, state, table, when } from "../../parts/basics.js";
import { describeCounts, taskCount } from "../../parts/progress.js";
import { definition } from "./definition.js";
import { notRun } from "./picker.js";

const PAGE = 100;
const MOST_SORTED = 10_000;

export function overviewTab({ job, task, query }) {
  const count = taskCount(job.counts);
  return [
    task && (count === 1 || query.task) && attempts(job, task, count > 1),
    count > 1 && tasks(job, count, query),
    job.readable && definition(job),
  ];
}

const ran = (attempt) => (attempt?.started_at ? between(attempt.started_at, attempt.ended_at) : none());
const usageCell = (key, format) => (attempt) =>
  attempt?.usage?.[key] == null ? none() : format(attempt.usage[key]);

function usageColumns(attempts) {
  const columns = [
    ["CPU time", "cpu_s", duration],
    ["Peak memory", "peak_memory_bytes", size],
    ["GPU use", "gpu_percent", (value) => `${number(value, 0)}%`],
    ["Peak GPU memory", "peak_gpu_memory_bytes", size],
  ];
  return columns
    .filter(([, key]) => attempts.some((attempt) => attempt?.usage?.[key] != null))
    .map(([title, key, format]) => [title, usageCell(key, format), "number wide"]);
}

function ending({ error, preemption, exit_code }) {
  if (preemption?.job)
    return [
      "For ",
      h("a", { href: jobUrl(preemption.job) }, h("bdi", preemption.job_name || preemption.job)),
    ];
  return error ? prose(capital(error)) : exit_code === null ? none() : `Exit code ${exit_code}`;
}

function attempts(job, task, isOneOfMany) {
  const rows = task.attempts
    .toReversed()
    .flatMap((each) => [each, ...each.members.map((member) => ({ ...member, of: each }))]);
  const logs = (row) =>
    jobUrl(job.id, "logs", {
      task: isOneOfMany ? task.index : null,
      attempt: (row.of ?? row).number,
      rank: row.rank,
    });
  const values = Object.entries({ ...task.parameters, ...task.metrics });
  return card(
    isOneOfMany ? `Attempts of task ${task.index}` : "Attempts",
    h(
      ".tags",
      values.map(([name, value]) =>
        h("span.tag", `${name} = ${typeof value === "string" ? value : measure(value)}`),
      ),
    ),
    rows.length
      ? table(
          [
            ["#", (row) => (row.of ? h("span.faint", `rank ${row.rank}`) : row.number)],
            ["State", (row) => state(row.state)],
            ["Node", (row) => (row.members?.length ? `${row.members.length} nodes` : nodeLink(row.node))],
            rows.some((row) => row.gpus.length) && [
              "GPUs",
              (row) =>
                milli(
                  sum(
                    (row.members?.length ? row.members : [row]).flatMap((part) => part.gpus),
                    (gpu) => gpu.gpu_milli,
                  ),
                ),
              "number wide",
            ],
            ["Started", (row) => (row.started_at ? when(row.started_at) : none()), "number wide"],
            ["Ran", ran, "number"],
            ...usageColumns(rows),
            ["Ending", ending, "fills wraps wide"],
            job.readable && ["", (row) => h("a", { href: logs(row) }, "Logs")],
          ],
          rows,
        )
      : notRun(task),
  );
}

/** `sort` is "p:NAME" for a parameter or "m:NAME" for a metric. Tasks without a value come last. */
function sorted(tasks, sort, isDescending) {
  const valueOf = (task) => (sort.startsWith("m:") ? task.metrics : task.parameters)?.[sort.slice(2)];
  const compare = (a, b) => a - b || String(a).localeCompare(String(b));
  const { valued = [], lacking = [] } = Object.groupBy(tasks, (task) =>
    valueOf(task) == null ? "lacking" : "valued",
  );
  return [...valued.sort((a, b) => (isDescending ? -1 : 1) * compare(valueOf(a), valueOf(b))), ...lacking];
}

function tasks(job, all, { sort, down, from }) {
  const count = sort ? Math.min(all, MOST_SORTED) : all;
  const first = Math.min(Math.max(parseInt(from) || 0, 0), count - 1);
  const last = Math.min(first + PAGE, count);
  const asked = sort ? { limit: MOST_SORTED } : { tasks: `${first}-${last - 1}`, limit: PAGE };
  const every = job.ended_at ? 10_000 : Math.max(1500, sort ? count * 3 : 0);
  const source = live(url(`/jobs/${job.id}`, asked), { every, series: `tasks ${job.id}` });
  const sorter = (key) => {
    const isSorted = sort === key;
    const href = here({ sort: key, down: isSorted && !down ? 1 : null, from: null });
    return h(
      "a.sorter",
      { href, "aria-current": isSorted && "true" },
      key.slice(2),
      isSorted && (down ? " ↓" : " ↑"),
    );
  };
  return card(
    Object.keys(job.spec.matrix ?? {}).length ? "Sweep" : "Tasks",
    h("span.soft", describeCounts(job.counts)),
    shown(source, (status) => {
      const rows = sort ? sorted(status.tasks, sort, down).slice(first, last) : status.tasks;
      const names = (key) => [...new Set(status.tasks.flatMap((task) => Object.keys(task[key] ?? {})))];
      const latest = (task) => task.attempts.at(-1);
      return table(
        [
          [
            "Task",
            (task) =>
              h("a", { href: here({ task: task.index }), "aria-label": `Task ${task.index}` }, task.index),
          ],
          ["State", (task) => state(task.state)],
          ...names("parameters").map((name) => [
            sorter(`p:${name}`),
            (task) => h("code.clipped", task.parameters[name]),
          ]),
          ...names("metrics").map((name) => [
            sorter(`m:${name}`),
            (task) => (name in task.metrics ? measure(task.metrics[name]) : none()),
            "number",
          ]),
          ["", (task) => latest(task)?.error && h("span.soft", latest(task).error), "fills"],
          ["Node", (task) => (latest(task) ? nodeLink(latest(task).node) : none()), "wide"],
          ["Attempts", (task) => task.attempts.length, "number wide"],
          ["Ran", (task) => ran(latest(task)), "number wide"],
          ...usageColumns(rows.map(latest)).map(([title, cell]) => [
            title,
            (task) => cell(latest(task)),
            "number wider",
          ]),
          job.readable && [
            "",
            (task) => latest(task) && h("a", { href: jobUrl(job.id, "logs", { task: task.index }) }, "Logs"),
          ],
        ],
        rows,
        (task) => ({ key: task.index }),
      );
    }),
    all > PAGE &&
      pager(
        `${number(first + 1)}–${number(last)} of ${count < all ? "the first " : ""}${number(count)}`,
        first > 0 && ["Previous", here({ from: Math.max(first - PAGE, 0) })],
        last < count && ["Next", here({ from: last })],
      ),
  );
}
