// Small helpers for making elements. Text always goes in as text, so no name can become markup.

export const $ = (selector) => document.querySelector(selector);

/** Makes an element. A property named `--x` is a CSS variable, and one named `aria-x` an attribute. */
export function element(tag, properties = {}, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(properties)) {
    if (name.startsWith("--")) made.style.setProperty(name, value);
    else if (name.includes("-") || name === "role") made.setAttribute(name, value);
    else made[name] = value;
  }
  made.append(...children.filter(Boolean));
  return made;
}

/** Replaces an element's children if they would look different, and keeps the keyboard's place among them. */
export function fill(parent, ...children) {
  const [old, made] = [[...parent.childNodes], element("div", {}, ...children)];
  if (old.length === made.childNodes.length && old.every((node, i) => node.isEqualNode(made.childNodes[i]))) return;
  const buttons = () => [...parent.querySelectorAll("button")];
  const place = buttons().indexOf(document.activeElement);
  parent.replaceChildren(...made.childNodes);
  buttons()[place]?.focus({ preventScroll: true });
}

export const number = (value) => value.toLocaleString("en");
export const count = (value, noun, plural = `${noun}s`) => `${number(value)} ${value === 1 ? noun : plural}`;
export const percent = (share) => `${Math.round(100 * share)}%`;

/** Returns a sentence of the library's, in which `this` is code, as nodes. */
export const prose = (text) => text.split("`").map((part, place) => (place % 2 ? element("code", {}, part) : part));

let toastTimer;

/** Shows a passing message, above any dialog. An error stays for longer. */
export function toast(text, isError = false) {
  const box = $("#toast");
  box.textContent = text;
  box.classList.toggle("error", isError);
  box.togglePopover(false);
  box.togglePopover(true);
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => box.togglePopover(false), isError ? 9000 : 2500);
}

export const complain = (error) => toast(error.message, true);

/** Asks for files, and calls `use` with them. */
export function chooseFiles(use) {
  const input = $("#files");
  input.value = "";
  input.onchange = () => use([...input.files]);
  input.click();
}
