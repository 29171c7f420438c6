// The bids of an auction side by side: rank, price, and what each would do to its node's fragmentation.

import { h } from "../../lib/dom.js";
import { capital, milli, number, plural, shortId, sum } from "../../lib/format.js";
import { here, jobUrl, query } from "../../lib/router.js";
import { icon, nodeLink, pager, prose } from "../../parts/basics.js";

const FIRST_SHOWN = 12;
const ANSWERS = { declined: "Declined", no_reply: "No reply", awaited: "No answer yet" };

/** Rounded as the auction's story does it. */
const amount = (price) => number(Number(price.toFixed(Math.abs(price) < 100 ? 3 : 1)), 3);

export function bids({ bidders: all, decided_by }) {
  const bidders = query().all ? all : all.slice(0, FIRST_SHOWN);
  const prices = bidders.map((each) => each.price ?? 0);
  const [low, high] = [Math.min(...prices, 0), Math.max(...prices, 0)];
  const place = (price) => (100 * (price - low)) / (high - low || 1);
  const changes = bidders.filter((each) => each.fragmentation).map((each) => each.fragmentation);
  const most = Math.max(...changes.flatMap(({ before, after }) => [before, after]), 1000);
  const row = (bidder) =>
    h(
      "li.bid",
      { key: bidder.node, class: bidder.tasks_won ? "won" : bidder.answer !== "bid" && "out" },
      h(
        ".bidder",
        h("span.medal", bidder.tasks_won > 0 && icon("check")),
        h("div", nodeLink(bidder.node), h("small", offer(bidder))),
      ),
      h(
        ".rank",
        h("b", { class: decided_by === "rank" && "decisive" }, bidder.rank),
        h(
          "small",
          { class: decided_by === "tiebreak" && "decisive", title: "A random number that breaks ties" },
          `draw ${bidder.tiebreak}`,
        ),
      ),
      bidder.answer === "bid"
        ? [
            price(bidder, place, decided_by === "price"),
            changes.length > 0 && fragmentation(bidder.fragmentation, most),
          ]
        : h(".refusal", h("b", ANSWERS[bidder.answer]), bidder.reason && [": ", prose(bidder.reason)]),
      h(
        ".answered",
        bidder.answer_ms !== null && `${number(bidder.answer_ms, bidder.answer_ms < 10 ? 1 : 0)} ms`,
        bidder.late && h("small", "after the award"),
      ),
      bidder.answer === "bid" && remarks(bidder),
    );
  const titles = ["Node", "Rank", "Price", changes.length > 0 && "Fragmentation, in GPUs", "Answered in"];
  return [
    h(
      "ol.bids",
      { class: !changes.length && "without-gpus" },
      h(
        "li.bid.titles",
        { "aria-hidden": "true" },
        titles.map((title) => title && h("span", title)),
      ),
      bidders.map(row),
    ),
    h(
      "p.footnote",
      changes.length
        ? "A price is what the node would lose of its worth to the tasks to come. Fragmentation is its free GPU that those could not use, before ○ and after ● this task."
        : "Without GPUs, a price follows from how idle the node is, and how many of the job's tasks it has.",
    ),
    all.length > bidders.length &&
      pager(`${bidders.length} of ${number(all.length)} bidders`, ["Show all", here({ all: 1 })]),
  ];
}

function offer({ tasks_won, gpus, answer }) {
  const devices = new Set(gpus.map((gpu) => gpu.id)).size;
  const share = devices > 0 && `${milli(sum(gpus, (gpu) => gpu.gpu_milli))} of ${plural(devices, "GPU")}`;
  if (tasks_won) return [`won ${plural(tasks_won, "task")}`, share && ` · ${share}`];
  return answer === "bid" && (share ? `offered ${share}` : "outbid");
}

function price({ price, estimate }, place, isDecisive) {
  if (price === null) return h(".price.faint", "no price");
  const [from, to] = [place(Math.min(price, 0)), place(Math.max(price, 0))];
  const differs = estimate !== null && Math.abs(price - estimate) > 5e-4;
  return h(
    ".price",
    h(
      ".track",
      h("u", { style: { left: `${place(0)}%` } }),
      h("i", { style: { left: `${from}%`, width: `${to - from}%` } }),
    ),
    h(
      "div",
      h("b", { class: isDecisive && "decisive" }, amount(price)),
      differs && h("small", `expected ${amount(estimate)}`),
    ),
  );
}

function fragmentation(change, most) {
  if (!change) return h(".change.faint", "no GPUs");
  const { before, after } = change;
  const at = (value) => `${(100 * value) / most}%`;
  const step = Math.round((after - before) / 10) * 10;
  return h(
    ".change",
    { class: step > 0 ? "worse" : step < 0 && "better" },
    h(
      ".track",
      h("i", { style: { left: at(Math.min(before, after)), width: at(Math.abs(after - before)) } }),
      h("s", { style: { left: at(before) } }),
      h("em", { style: { left: at(after) } }),
    ),
    h(
      "div",
      h("b", step ? `${step > 0 ? "+" : "−"}${milli(Math.abs(step))}` : "±0"),
      h("small", `${milli(before)} → ${milli(after)}`),
    ),
  );
}

function remarks({ reason, stops }) {
  const victim = ({ job, index }, at) => [
    at ? ", " : " It would first stop ",
    h("a", { href: jobUrl(job, "", { task: index }) }, `${shortId(job)}/${index}`),
  ];
  return (reason || stops.length > 0) && h("p.remarks", reason && `${capital(reason)}.`, stops.map(victim));
}
