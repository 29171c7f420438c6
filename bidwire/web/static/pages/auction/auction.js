// One auction: who won and why, how the field narrowed, each bid, and each ranker's verdict.

import { url } from "../../lib/api.js";
import { h } from "../../lib/dom.js";
import { milli, moment, number, plural, shortId, size, sum } from "../../lib/format.js";
import { live } from "../../lib/live.js";
import { jobUrl } from "../../lib/router.js";
import { card, empty, icon, nodeLink, owner, shown } from "../../parts/basics.js";
import { bids } from "./bids.js";
import { verdicts } from "./verdicts.js";

export const DECIDERS = {
  rank: { short: "best rank", title: "won on rank" },
  price: { short: "lowest price", title: "won on price" },
  tiebreak: { short: "tie-break", title: "won the tie-break" },
  plan: { short: "as planned", title: "won as planned" },
  alone: { short: "sole bidder", title: "won unopposed" },
  all: { short: "all won", title: "won" },
  prefetch: { short: "sent ahead", title: "got work ahead" },
  open: { short: "bidding", title: "Nodes are bidding" },
  unsold: { short: "no award", title: "Nobody won" },
};
const RULES = { rank: "Highest rank", price: "Lowest price", tiebreak: "Tie-break" };

export const winnersOf = (auction) => auction.bidders.filter((each) => each.tasks_won);

export function auctionView(auction) {
  const job = live(`/jobs/${auction.job}?limit=0`, { every: false }).data;
  const rankings = live(url(`/auctions/${auction.id}/rankings`, { time: auction.time }), { every: false });
  const winners = winnersOf(auction);
  const who =
    winners.length > 1
      ? `${plural(winners.length, "node")} `
      : winners.length > 0 && [nodeLink(winners[0].node), " "];
  const isPrivate = rankings.error?.code === "forbidden";
  return [
    h(
      "section.card.verdict",
      h(
        "p.lot",
        h("a", { href: jobUrl(auction.job) }, h("bdi", auction.job_name || shortId(auction.job))),
        job && [owner(job.owner), h("span", needs(job.spec))],
        h("time", moment(auction.time)),
      ),
      h("h2", who, DECIDERS[auction.decided_by].title),
      h("p.story", auction.story),
      funnel(auction, rankings.data),
    ),
    card("Bids", rules(auction.decided_by), bids(auction)),
    card(
      "Rankers",
      h("span.soft", "Their verdicts add up to a node's rank"),
      isPrivate
        ? empty("The verdicts are private", "They quote the job, which its owner has not shared.")
        : shown(rankings, (found) => verdicts(auction, found)),
    ),
  ];
}

function needs({ resources: { cpu_milli = 1000, gpu_milli, memory_bytes, gpu_models } = {}, nodes }) {
  const gpu = gpu_milli && `${milli(gpu_milli)} ${gpu_models?.join(" or ") ?? "GPU"}`;
  return [nodes && `${nodes} nodes`, gpu, `${milli(cpu_milli)} CPU`, memory_bytes && size(memory_bytes)]
    .filter(Boolean)
    .join(" · ");
}

/** The three comparisons in their order, up to the one that decided. */
function rules(decider) {
  const deciding = Object.keys(RULES).indexOf(decider);
  const step = (title, at) =>
    h(
      "li",
      { class: at === deciding ? "decided" : at < deciding && "level" },
      at === deciding && icon("check"),
      title,
      at < deciding && ": tied",
    );
  return (
    deciding >= 0 &&
    h("ol.rules", { "aria-label": "What is compared, in order" }, Object.values(RULES).map(step))
  );
}

function funnel(auction, rankings) {
  const { bidders, award_ms } = auction;
  const asked = bidders.length;
  const nodes = rankings && Math.max(rankings.nodes, asked);
  const suited = rankings && Math.max(nodes - sum(rankings.excluded, (group) => group.count), asked);
  const bid = bidders.filter((each) => each.answer === "bid").length;
  const won = winnersOf(auction).length;
  const stages = [
    [nodes, "in the cluster", "now"],
    [
      suited,
      suited === 1 ? "suits the job" : "suit the job",
      rankings && (nodes > suited ? `${number(nodes - suited)} excluded` : "none excluded"),
    ],
    [asked, "asked", "the best with room"],
    [bid, "bid", asked > bid ? `${number(asked - bid)} did not` : "all answered"],
    [
      won,
      "won",
      won > 0 &&
        `${plural(
          sum(bidders, (each) => each.tasks_won),
          "task",
        )} in ${number(award_ms, award_ms < 10 ? 1 : 0)} ms`,
    ],
  ];
  const most = nodes ?? asked;
  // On a scale of logarithms, three nodes of five thousand still show.
  const height = (count) => (100 * (most > 50 ? Math.log1p(count) / Math.log1p(most) : count / most)) / 2;
  const stage = ([count, title, note], at) => {
    const [from, to] = [count ?? asked, stages[at + 1]?.[0] ?? count ?? asked].map(height);
    const d = `M0 ${50 - from}H55C80 ${50 - from} 75 ${50 - to} 100 ${50 - to}V${50 + to}C75 ${50 + to} 80 ${50 + from} 55 ${50 + from}H0z`;
    return h(
      "li",
      h(
        "svg",
        { viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": "true" },
        h("path", { d }),
      ),
      h("p", h("b", count === undefined ? "–" : number(count)), " ", title),
      h("small", count !== undefined && note),
    );
  };
  return h("ol.funnel", { "aria-label": "How the nodes were narrowed down" }, stages.map(stage));
}
