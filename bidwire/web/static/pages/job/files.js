// A task's outputs and its checkpoint, to download.

import { url } from "../../lib/api.js";
import { h } from "../../lib/dom.js";
import { ago, capital, number, plural, size } from "../../lib/format.js";
import { live } from "../../lib/live.js";
import { callout, card, empty, prose, shown, table } from "../../parts/basics.js";
import { downloadButton } from "../../parts/overlays.js";
import { notRun, picked, picker } from "./picker.js";

export function filesTab({ job, task, query }) {
  const chosen = { attempt: task?.accepted?.toString(), ...query };
  const { attempt, rank, place } = picked(task, chosen);
  const part = attempt?.members[rank] ?? attempt;
  const save = task?.checkpoint;
  let outputs;
  if (part?.result_removed) outputs = empty("Its outputs are gone", prose(capital(part.result_removed)));
  else if (part?.result) outputs = folder(job, place, part.result);
  else if (!job.spec.outputs?.length)
    outputs = empty("This job keeps no outputs", prose("Name the files to keep with `--output PATH`."));
  else if (!attempt) outputs = notRun(task);
  else if (attempt.ended_at) outputs = empty("No outputs", "This attempt left none.");
  else outputs = empty("No outputs yet", "They show here once the attempt has ended.");
  const isDoubtful = job.spec.verify && part?.result && attempt.number !== task.accepted;
  return [
    isDoubtful && callout("warn", "Not verified", h("p", "This attempt is not the one that was accepted.")),
    card("Outputs", picker(job, task, chosen), outputs),
    save &&
      card(
        "Checkpoint",
        h("span.soft", `saved ${ago(save.saved_at)} by attempt ${save.attempt}`),
        save.removed
          ? empty("It is gone", prose(capital(save.removed)))
          : folder(job, { task: task.index, rank, checkpoint: true }, save.location),
      ),
  ];
}

/** `version` changes with the content. */
function folder(job, place, version) {
  const source = live(`${url(`/jobs/${job.id}/files`, place)}#${version}`, { every: false });
  const link = (path) => url(`/jobs/${job.id}/files/download`, { ...place, path });
  return shown(source, ({ files, count, size_bytes }) => {
    const more = count > files.length && `. These are the first ${number(files.length)}`;
    return [
      table(
        [
          ["Path", (file) => h("code", file.path), "fills"],
          ["Size", (file) => size(file.size_bytes), "number"],
          ["", (file) => downloadButton(link(file.path), "", `Download ${file.path}`), "number"],
        ],
        files,
      ),
      h(
        "footer.pager",
        h("span", `${plural(count, "file")}, ${size(size_bytes)}`, more),
        downloadButton(link(), "Download all"),
      ),
    ];
  });
}
