// The address says what is shown. Links within the dashboard change it without loading a page.

import { url } from "./api.js";
import { redraw } from "./dom.js";

export const query = () => Object.fromEntries(new URLSearchParams(location.search));

/** This view's address, with some parameters changed. */
export const here = (changes) => url(location.pathname, { ...query(), ...changes });

export const jobUrl = (id, tab, parameters) => url(`/jobs/${id}${tab ? `/${tab}` : ""}`, parameters);
export const nodeUrl = (name) => `/nodes/${encodeURIComponent(name)}`;

export function go(address, { replace = false } = {}) {
  const from = location.pathname;
  history[replace ? "replaceState" : "pushState"](null, "", address);
  redraw();
  if (location.pathname.split("/", 3).join() !== from.split("/", 3).join()) {
    scrollTo(0, 0);
    document.querySelector("main").focus({ preventScroll: true });
  }
}

addEventListener("popstate", redraw);
addEventListener("click", (event) => {
  const link = event.target.closest("a[href^='/']");
  if (!link || event.defaultPrevented || event.metaKey || event.ctrlKey || event.shiftKey || event.altKey)
    return;
  event.preventDefault();
  go(link.getAttribute("href"));
});
