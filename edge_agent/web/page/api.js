const TIMEOUT_MS = 5000;
/** The device's root, which a reverse proxy may put under a prefix. */
export const ROOT_URL = new URL(new URL("..", import.meta.url).pathname, location.origin);
const LOGIN_URL = new URL("page/login.html", ROOT_URL);
let isOpeningLogin = false;

/** Leave for the login form, unless the request only overlapped the renewal of the session. */
async function openLoginForm() {
  if (isOpeningLogin || location.pathname === LOGIN_URL.pathname) return;
  isOpeningLogin = true;
  await new Promise((resolve) => setTimeout(resolve, 500));
  const response = await fetch(new URL("api/session", ROOT_URL)).catch(() => null);
  isOpeningLogin = response?.status === 401;
  const next = location.pathname.slice(ROOT_URL.pathname.length) + location.search;
  if (isOpeningLogin) location.assign(`${LOGIN_URL}?${new URLSearchParams({ next })}${location.hash}`);
}

/** Return the JSON response. Throws an error with the device's `message`, `status` and `problems`. */
export async function requestJson(path, method = "GET", body = undefined, headers = {}, timeoutMs = TIMEOUT_MS) {
  // A page opened with a login in its URL may not fetch relative to that URL.
  const response = await fetch(new URL(path, location.origin + location.pathname), {
    method,
    headers: body ? { "Content-Type": "application/json", ...headers } : headers,
    body: body && JSON.stringify(body),
    signal: AbortSignal.timeout(timeoutMs),
  }).catch((cause) => {
    throw new Error("No answer from the device. Try again.", { cause });
  });
  if (response.status === 401) openLoginForm();
  const result = await response.json();
  if (response.ok) return result;
  throw Object.assign(new Error(result.error), { status: response.status, problems: result.problems });
}

/** Call `task` repeatedly, `intervalMs` after each call has finished. */
export async function startPolling(task, intervalMs) {
  for (;;) {
    await task().catch(console.warn);
    await new Promise((resolve) => setTimeout(resolve, intervalMs));
  }
}
