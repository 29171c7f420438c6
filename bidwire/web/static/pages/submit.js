// The form for a new job. It is checked as it is typed.

import { post } from "../lib/api.js";
import { h, redraw } from "../lib/dom.js";
import { capital, plural } from "../lib/format.js";
import { go, jobUrl } from "../lib/router.js";
import { callout, card, heading, prose, shown } from "../parts/basics.js";
import { describeError, fieldAtFault, JobForm, jobFields } from "../parts/job_form.js";
import { tell } from "../parts/overlays.js";

const CHECK_AFTER_MS = 500;
const GROUPS = {
  "What to run": ["command", "name", "image", "requirements"],
  "What each task needs": ["gpu", "cpu", "memory", "gpu_model", "gpu_memory", "timeout"],
  "Tasks and files": ["count", "matrix", "env", "upload", "outputs", "checkpoint"],
};

let form = new JobForm(checkSoon);
let fields = [];
let outcome = {};
let timer;
let requests = 0;
let isSending = false;

function checkSoon() {
  clearTimeout(timer);
  timer = setTimeout(() => send(true), CHECK_AFTER_MS);
}

async function send(dry_run) {
  clearTimeout(timer);
  if (isSending) return;
  const request = ++requests;
  isSending = !dry_run;
  redraw();
  const found = await post("/jobs", { job: form.document(fields), dry_run }).catch((error) => ({ error }));
  if (request !== requests) return;
  isSending = false;
  // Someone who has not come to the command yet needs no telling.
  outcome = dry_run && fieldAtFault(found.error) === "command" && !form.typed.command ? {} : found;
  if (found.id) {
    [form, outcome] = [new JobForm(checkSoon), {}];
    tell("The job is submitted", found.warnings);
    go(jobUrl(found.id));
  } else if (!dry_run) document.getElementById(`field-${fieldAtFault(found.error)}`)?.focus();
  redraw();
}

export function submitPage({ session }) {
  return [
    heading(
      "New job",
      h("span", "Its owner is ", h("bdi", session.identity), ". Paths start in ", h("code", session.folder)),
    ),
    shown(jobFields(), (all) => {
      fields = all;
      const { error } = outcome;
      const grouped = Object.values(GROUPS).flat();
      const others = all.filter((field) => !grouped.includes(field.key));
      const inputs = (keys) =>
        form.inputs(
          keys.map((key) => all.find((field) => field.key === key)),
          { error },
        );
      const onsubmit = (event) => {
        event.preventDefault();
        send(false);
      };
      return h(
        "form.split",
        { onsubmit },
        h(
          ".stack",
          Object.entries(GROUPS).map(([title, keys]) => card(title, "", inputs(keys))),
          h("details.card", h("summary", "Every other field"), form.inputs(others, { error })),
        ),
        h(
          ".stack.sticky",
          card("The same in a terminal", "", h("pre.command", form.commandLine(all))),
          verdict(),
          h("button.primary.large", { "aria-disabled": isSending && "true" }, "Submit"),
        ),
      );
    }),
  ];
}

function verdict() {
  const { error, job, warnings } = outcome;
  if (error) return callout("bad", "", h("p", { role: "alert" }, prose(describeError(error))));
  if (warnings?.length)
    return callout(
      "warn",
      "",
      warnings.map((text) => h("p", prose(capital(text)))),
    );
  return (
    job && callout("good", "", h("p", `It passes the checks, and has ${plural(job.count ?? 1, "task")}.`))
  );
}
