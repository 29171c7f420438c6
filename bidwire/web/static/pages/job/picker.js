// Chooses the task, the attempt and the rank that a tab shows.

import { h } from "../../lib/dom.js";
import { number } from "../../lib/format.js";
import { go, here } from "../../lib/router.js";
import { choice, empty } from "../../parts/basics.js";
import { taskCount } from "../../parts/progress.js";

export function picked(task, query) {
  const attempt =
    task?.attempts.find((each) => String(each.number) === query.attempt) ?? task?.attempts.at(-1);
  const rank = attempt?.members[query.rank]?.rank ?? 0;
  return { attempt, rank, place: { task: task?.index, attempt: attempt?.number, rank } };
}

/** What a tab shows of a task that has no attempt. */
export const notRun = (task) =>
  empty(
    "It has not run",
    task?.state === "queued" ? "This fills in once a node has won it." : "It ended before any node took it.",
  );

function taskPicker(job, task) {
  const last = taskCount(job.counts) - 1;
  const onchange = ({ target }) => target.reportValidity() && go(here({ task: target.value, attempt: null }));
  const input = h("input", { type: "number", min: 0, max: last, value: String(task?.index), onchange });
  return last > 0 && h("label.picker", "Task", input, h("span.faint", `of 0–${number(last)}`));
}

export function picker(job, task, query) {
  const { attempt, rank } = picked(task, query);
  const attempts =
    task?.attempts.map((each) => [each.number, `Attempt ${each.number} on ${each.node}`]) ?? [];
  const ranks = attempt?.members.map((each) => [each.rank, `Rank ${each.rank} on ${each.node}`]) ?? [];
  return [
    taskPicker(job, task),
    attempts.length > 1 && choice("Attempt", "attempt", attempts, attempt.number),
    ranks.length > 1 && choice("Rank", "rank", ranks, rank),
  ];
}
