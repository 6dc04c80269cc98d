// Requests to the server, which all carry the key from the page's address.

export const key = new URLSearchParams(location.search).get("token") ?? "";

/** A request that failed. Its status is 0 if the server did not answer. */
export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export async function request(path, options = {}) {
  const headers = { Authorization: `Bearer ${encodeURIComponent(key)}`, ...options.headers };
  const response = await fetch(`api/${path}`, { ...options, headers }).catch(() => {
    throw new Refusal(0, "The server does not answer, so that was not done.");
  });
  if (response.ok) return response;
  const { detail } = await response.json().catch(() => ({}));
  throw new Refusal(response.status, typeof detail === "string" ? detail : `The server answered ${response.status}.`);
}

export const get = async (path) => (await request(path)).json();

export async function post(path, body) {
  const options = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  return (await request(path, { ...options, priority: "high", keepalive: options.body.length < 2000 })).json();
}

export async function upload(path, file) {
  const body = new FormData();
  body.append("file", file);
  return (await request(path, { method: "POST", body })).json();
}

export const pictureOf = (id, size = "small") => `api/images/${id}?size=${size}&token=${encodeURIComponent(key)}`;
