// Inputs for a job's fields. The server lists the fields, and checks what is typed as the command line does.

import { h, redraw } from "../lib/dom.js";
import { capital, shellWord } from "../lib/format.js";
import { live } from "../lib/live.js";
import { prose } from "./basics.js";

// These need a terminal.
const LEFT_OUT = new Set(["stdin", "tty"]);
const LABELS = {
  cpu: "CPUs",
  gpu: "GPUs",
  gpu_memory: "GPU memory",
  gpu_model: "GPU model",
  env: "Variables",
  matrix: "Sweep",
  at: "Start at",
};

const EXAMPLES = { command: "python train.py --lr 0.01", at: "" };
const EXAMPLES_BY_METAVAR = { SIZE: "such as 16GiB", TIME: "such as 90s or 2h" };

const labelOf = (key) => LABELS[key] ?? capital(key.replaceAll("_", " "));

/** A metavar such as NAME=A,B shows a syntax. One such as N says nothing that the label does not. */
const example = (key, metavar) =>
  EXAMPLES[key] ?? EXAMPLES_BY_METAVAR[metavar] ?? (/^\w+$/.test(metavar) ? "" : metavar);

export const jobFields = () => live("/fields", { every: false });

/** The field that an error is about: its message starts with that key. */
export const fieldAtFault = (error) => error?.message.match(/^(?:resources\.)?(\w+):/)?.[1];

const withoutKey = (error) => error.message.replace(/^\S+ /, "");

/** An error's message, with the field's label in place of its key. */
export function describeError(error) {
  const key = fieldAtFault(error);
  return key ? `${labelOf(key)}: ${withoutKey(error)}` : capital(error.message);
}

const lines = (text) =>
  text
    .split("\n")
    .map((line) => line.trim())
    .filter(Boolean);

export class JobForm {
  typed = {};

  constructor(onChange = () => {}) {
    this.onChange = onChange;
  }

  /** `current` has a job's values by key, which stand in the inputs that are empty. */
  inputs(fields, { current, error } = {}) {
    const shown = fields.filter((field) => !LEFT_OUT.has(field.key));
    return h(
      ".fields",
      shown.map((field) => this.#input(field, current, fieldAtFault(error) === field.key && error)),
    );
  }

  #input({ key, metavar, help, choices, repeatable }, known, error) {
    const value = this.typed[key] ?? "";
    const isCommand = key === "command";
    const props = {
      id: `field-${key}`,
      value,
      placeholder: known ? asText(known[key], isCommand) : example(key, metavar),
      spellcheck: "false",
      autocapitalize: "off",
      autocomplete: "off",
      "aria-invalid": error && "true",
      "aria-describedby": `help-${key}`,
      oninput: ({ target }) => {
        this.typed[key] = target.value;
        this.onChange();
        redraw();
      },
    };
    let input = h("input", props);
    if (choices.length) {
      const options = choices.map((each) =>
        h("option", { value: String(each) }, { true: "yes", false: "no" }[each] ?? each),
      );
      input = h("select", props, h("option", { value: "" }, known ? "unchanged" : "default"), options);
    } else if (repeatable || isCommand) {
      input = h("textarea", {
        ...props,
        rows: Math.min(Math.max(value.split("\n").length, isCommand ? 2 : 1), 12),
      });
    }
    const about = isCommand ? "It runs through sh -c." : known ? help.split(" Default: ")[0] : help;
    return h(
      ".field",
      { key, class: isCommand && "whole" },
      h("label", { for: props.id }, labelOf(key)),
      input,
      error
        ? h("small.wrong", { id: `help-${key}` }, prose(capital(withoutKey(error))))
        : h("small", { id: `help-${key}` }, about, repeatable && " More go on further lines."),
    );
  }

  #given(fields) {
    return fields.map((field) => [field, this.typed[field.key]?.trim()]).filter(([, text]) => text);
  }

  /** What has been typed, as the keys of a job file. */
  document(fields) {
    const variable = (line) => (line.includes("=") ? line.split(/=(.*)/s, 2) : [line, `\${${line}}`]);
    const read = ({ key, repeatable, choices }, text) => {
      if (key === "env") return Object.fromEntries(lines(text).map(variable));
      return repeatable ? lines(text) : choices[0] === true ? text === "true" : text;
    };
    return Object.fromEntries(this.#given(fields).map(([field, text]) => [field.key, read(field, text)]));
  }

  commandLine(fields) {
    const words = this.#given(fields).flatMap(([{ key, flag, repeatable, choices }, text]) => {
      if (key === "command") return [];
      if (choices[0] === true) return text === "true" ? flag : flag.replace("--", "--no-");
      return (repeatable ? lines(text) : [text]).map((each) => `${flag} ${shellWord(each)}`);
    });
    const command = this.typed.command?.trim();
    return ["bidwire submit", ...words, ...(command ? [`--shell ${shellWord(command)}`] : [])].join(
      " \\\n  ",
    );
  }
}

/** A value of a job file, on one line. */
export function asText(value, isCommand = false) {
  if (Array.isArray(value))
    return isCommand ? value.map(shellWord).join(" ") : value.map((each) => asText(each)).join(", ");
  if (value?.constructor === Object)
    return Object.entries(value)
      .map(([key, its]) => `${key}=${asText(its)}`)
      .join("  ");
  return String(value ?? "");
}
