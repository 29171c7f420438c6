// Cancel, retry, update and rerun.

import { post } from "../../lib/api.js";
import { h } from "../../lib/dom.js";
import { jobName, plural } from "../../lib/format.js";
import { go, jobUrl } from "../../lib/router.js";
import { shown } from "../../parts/basics.js";
import { JobForm, jobFields } from "../../parts/job_form.js";
import { ask, tell, tick } from "../../parts/overlays.js";
import { jobDocument, presentable } from "./definition.js";

const USUAL_CHANGES = ["timeout", "priority", "gpu", "cpu", "memory", "select"];
const USUAL_FOR_RERUN = ["command", "name", "env", "gpu", "cpu", "memory", "timeout"];

export function actions(job, session) {
  const isOurs = session.admin || job.owner === session.identity;
  const button = (label, open) => h("button", { key: label, onclick: () => open(job) }, label);
  return [
    isOurs && job.counts.failed + job.counts.cancelled > 0 && button("Retry", retry),
    isOurs && !job.ended_at && button("Update", update),
    job.readable && button("Rerun", rerun),
    isOurs && !job.ended_at && button("Cancel", cancel),
  ];
}

function cancel(job) {
  ask({
    title: `Cancel ${jobName(job)}?`,
    body: () => [
      h(
        "p",
        `This ends ${plural(job.counts.running + job.counts.queued, "task")}. You can retry it later.`,
      ),
      job.counts.running > 0 && tick("force", "Kill them at once, with no time to save their work"),
    ],
    verb: "Cancel the job",
    danger: true,
    action: async ({ force }) => {
      const { changed } = await post(`/jobs/${job.id}/cancel`, { force: force?.checked ?? false });
      tell(`Cancelled ${plural(changed, "task")}`);
    },
  });
}

/** A dialog with the fields that may change. The job's present values stand in those left empty. */
function askForChanges(job, { verb, about, usual, mayChange, send }) {
  const form = new JobForm();
  let fields = [];
  const body = (error) => {
    const options = { error, current: presentable(jobDocument(job).data ?? {}) };
    return shown(jobFields(), (all) => {
      fields = all.filter(mayChange);
      return [
        h("p", about),
        form.inputs(
          usual.map((key) => fields.find((field) => field.key === key)),
          options,
        ),
        h(
          "details",
          h("summary", "Every other field"),
          form.inputs(
            fields.filter((field) => !usual.includes(field.key)),
            options,
          ),
        ),
      ];
    });
  };
  ask({
    title: `${verb} ${jobName(job)}`,
    body,
    verb,
    action: () => send({ changes: form.document(fields) }),
  });
}

const retry = (job) =>
  askForChanges(job, {
    verb: "Retry",
    about:
      "Its failed and cancelled tasks are queued again, under the same id. What you leave empty stays as it is.",
    usual: USUAL_CHANGES,
    mayChange: (field) => field.updatable,
    send: async (body) =>
      tell(`Queued ${plural((await post(`/jobs/${job.id}/retry`, body)).changed, "task")} again`),
  });

const update = (job) =>
  askForChanges(job, {
    verb: "Update",
    about: "What you leave empty stays as it is. A new timeout also reaches the tasks that run.",
    usual: USUAL_CHANGES,
    mayChange: (field) => field.updatable,
    send: async (body) => tell("The job is updated", (await post(`/jobs/${job.id}/update`, body)).warnings),
  });

const rerun = (job) =>
  askForChanges(job, {
    verb: "Rerun",
    about: "This makes a new job with the same uploads. What you leave empty stays as it is.",
    usual: USUAL_FOR_RERUN,
    mayChange: () => true,
    send: async (body) => {
      const { id, warnings } = await post(`/jobs/${job.id}/rerun`, body);
      tell("The new job is submitted", warnings);
      go(jobUrl(id));
    },
  });
