// A job's fields as the screen may show them, which is without the values that may be secret.

import { h } from "../../lib/dom.js";
import { live } from "../../lib/live.js";
import { card, facts, shown } from "../../parts/basics.js";
import { asText } from "../../parts/job_form.js";

const MOST_LETTERS = 4000;

const withoutSecrets = (address) =>
  address?.includes("://") ? address.replace(/\/\/[^/]*@/, "//").split("?")[0] : address;

/** An input that is given inline has no address, and its data stays out. */
const describeInput = ({ source, target }) =>
  source && !source.startsWith("data:") ? withoutSecrets(source) : target;

export const jobDocument = (job) => live(`/jobs/${job.id}/document`, { every: 60_000 });

export const presentable = ({ resources, env, notify, inputs, module, ...rest }) => ({
  ...rest,
  cpu: 1,
  ...resources,
  module: withoutSecrets(module),
  inputs: inputs?.map(describeInput),
  env: env && Object.keys(env),
  notify: notify && "a webhook",
});

export function definition(job) {
  const text = (key, value) => asText(value, key === "command").slice(0, MOST_LETTERS);
  const fact = ([key, value]) => value != null && key !== "name" && [key, h("code", text(key, value))];
  const draw = (document) => facts(Object.entries(presentable(document)).map(fact));
  return card("Definition", "", shown(jobDocument(job), draw));
}
