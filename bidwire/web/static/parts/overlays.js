// What appears above a page: a dialog that asks before an action, and a note of what came of it.

import { download } from "../lib/api.js";
import { h, redraw } from "../lib/dom.js";
import { capital } from "../lib/format.js";
import { refresh } from "../lib/live.js";
import { callout, icon, prose } from "./basics.js";
import { describeError } from "./job_form.js";

const NOTE_MS = 6000;
let dialog = null;
let note = null;

export function tell(text, warnings = []) {
  const told = (note = { text, warnings });
  redraw();
  if (!warnings.length) setTimeout(() => note === told && dismiss(), NOTE_MS);
}

function dismiss() {
  note = null;
  redraw();
}

/** Run an action that needs no dialog. */
export async function act(action) {
  try {
    await action();
    refresh();
  } catch (error) {
    tell("That did not work", [error.message]);
  }
}

/** `body` gets the last error. `action` gets the form's elements, and the dialog stays open if it throws. */
export function ask({ title, body, verb, danger, action }) {
  dialog = { title, body, verb, danger, action };
  redraw();
}

export const downloadButton = (path, label, name = label) =>
  h("button", { "aria-label": name, onclick: () => act(() => download(path)) }, icon("download"), label);

export const tick = (name, label) => h("label.tick", h("input", { type: "checkbox", name }), label);

async function confirm(event) {
  event.preventDefault();
  const form = event.target;
  const asked = dialog;
  if (asked.isBusy) return;
  asked.isBusy = true;
  redraw();
  try {
    await asked.action(form.elements);
    form.closest("dialog").close();
    refresh();
  } catch (error) {
    asked.error = error;
  }
  asked.isBusy = false;
  redraw();
}

function dialogView({ title, body, verb, danger, error, isBusy }) {
  return h(
    "dialog",
    {
      "aria-label": title,
      after: (element) => {
        if (!element.wasOpened) element.showModal();
        element.wasOpened = true;
      },
      onclose: () => {
        dialog = null;
        redraw();
      },
    },
    h(
      "form",
      { onsubmit: confirm },
      h("h2", title),
      body(error),
      error && callout("bad", "", h("p", { role: "alert" }, prose(describeError(error)))),
      h(
        ".actions",
        h("button", { type: "button", onclick: (event) => event.target.closest("dialog").close() }, "Back"),
        h("button", { class: danger ? "danger" : "primary", "aria-disabled": isBusy && "true" }, verb),
      ),
    ),
  );
}

const noteView = ({ text, warnings }) =>
  h(
    ".note-card",
    h(
      "div",
      h("strong", text),
      warnings.map((warning) => h("p", prose(capital(warning)))),
    ),
    h("button.plain", { "aria-label": "Dismiss", onclick: dismiss }, "×"),
  );

export const overlays = () => [
  dialog && dialogView(dialog),
  h(".notes", { role: "status" }, note && noteView(note)),
];
