// Calls the JSON API, with the token that came in the page's first address.

const given = new URL(location.href);
if (given.searchParams.has("token")) {
  localStorage.setItem("token", given.searchParams.get("token"));
  given.searchParams.delete("token");
  history.replaceState(null, "", given);
}

export class Problem extends Error {
  constructor(status, code, message) {
    super(message);
    Object.assign(this, { status, code });
  }

  /** Whether the same request may well succeed later. */
  get passes() {
    return this.status === 0 || this.status >= 500;
  }
}

/** A path with those of the parameters that have a value. */
export function url(path, parameters = {}) {
  const query = new URLSearchParams(
    Object.entries(parameters).filter(([, value]) => value != null && value !== ""),
  );
  return query.size ? `${path}?${query}` : path;
}

async function call(path, options) {
  let response, answer;
  try {
    const headers = {
      Authorization: `Bearer ${localStorage.getItem("token")}`,
      "Content-Type": "application/json",
    };
    response = await fetch(`/api${path}`, { headers, ...options });
    answer = await response.json();
  } catch {
    throw new Problem(0, "no_server", "`bidwire web` does not answer");
  }
  if (!response.ok) throw new Problem(response.status, answer.error.code, answer.error.message);
  return answer;
}

export const get = (path) => call(path);
export const post = (path, body = {}) => call(path, { method: "POST", body: JSON.stringify(body) });

export async function download(path) {
  const link = document.createElement("a");
  link.href = (await post("/links", { url: `/api${path}` })).url;
  link.download = "";
  link.click();
}
