// Asking the server, or else the data in a saved page. access.py explains the challenge.

const { names: RUN_NAMES, saved: SAVED, challenge: FIRST_CHALLENGE } = JSON.parse(byId("given").textContent);
const TIMEOUT_MS = 60000;
let proof = SAVED ? null : sign(FIRST_CHALLENGE);

async function sign(challenge) {
  const bytes = (text) => new TextEncoder().encode(text);
  const token = new URLSearchParams(location.search).get("token");
  const key = await crypto.subtle.importKey("raw", bytes(token), { name: "HMAC", hash: "SHA-256" }, false, ["sign"]);
  const signature = new Uint8Array(await crypto.subtle.sign("HMAC", key, bytes(challenge)));
  return token.slice(0, challenge.length) + [...signature].map((byte) => byte.toString(16).padStart(2, "0")).join("");
}

/** `what` is "overview", "curves" or "evidence". `query.run` says of which run. */
async function ask(what, query) {
  if (SAVED) return what === "evidence" ? SAVED[query.run].evidence[query.incident] : SAVED[query.run][what];
  const get = async () =>
    fetch(`${what}?${new URLSearchParams({ token: await proof, ...query })}`, { signal: AbortSignal.timeout(TIMEOUT_MS) });
  let response = await get();
  if (response.headers.has("X-Challenge")) { // The server has been restarted.
    proof = sign(response.headers.get("X-Challenge"));
    response = await get();
  }
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}
