// Starts the page, draws its frame, and hands keys and dropped files to the screen in view.

import { get } from "./api.js";
import { addImages, commands, drawBrowser, focusGrid, grid, stepList } from "./browser.js";
import { DIGITS, drawClasses } from "./classes.js";
import { $, count, element, fill, number } from "./dom.js";
import { drawFindings } from "./findings.js";
import { follow, isLearning, onChange, store } from "./store.js";
import { drawUse, tryImages } from "./use.js";
import { openViewer, toggleMap } from "./viewer.js";

const SCREENS = ["label", "review", "understand", "use"];
const FAILURES = {
  embed: "Reading the images has stopped",
  learn: "Your labels are saved, but it cannot learn from them",
  save: "Your labels are saved, but the classifier is not",
};
const NO_KEY =
  "Open the whole address that “ifr serve” printed, with the key at its end. The key is new each time that it starts.";

const screen = () => (store.state ? (SCREENS.find((name) => location.hash === `#${name}`) ?? "label") : "use");

function draw() {
  for (const link of $("#screens").children) link.ariaCurrent = link.hash === `#${screen()}` ? "page" : null;
  $("#use").hidden = screen() !== "use";
  drawStatus();
  drawClasses();
  drawBrowser(screen());
  drawFindings(screen());
  drawUse(store.state.model);
}

function drawStatus() {
  const { state, trouble, images, numSending } = store;
  const alerts = Object.entries(state.errors).map(([work, error]) => `${FAILURES[work]}. ${error}.`);
  if (trouble)
    alerts.unshift(
      trouble.status === 401
        ? `The server has been started again. ${NO_KEY}`
        : "The server does not answer. The labels that you see are saved. If it has stopped, start it again and open its new address.",
    );
  fill($("#alerts"), ...alerts.map((words) => element("p", {}, words)));

  const [words, kind] = trouble
    ? ["Offline", "error"]
    : numSending
      ? ["Saving…", "busy"]
      : isLearning()
        ? ["Saved. Learning…", "busy"]
        : ["All saved", "done"];
  Object.assign($("#activity"), { textContent: words, className: kind });

  const [work, done, left] = state.waiting
    ? ["Reading images", images.length, state.waiting]
    : ["Looking for defects", images.length - state.stale, state.stale];
  $("#progress").hidden = !left || "embed" in state.errors;
  $("#progress p").textContent = `${work}: ${number(done)} of ${number(done + left)}`;
  Object.assign($("#progress progress"), { value: done, max: done + left || 1 });

  const { count: total, first } = state.problems;
  Object.assign($("#show-problems"), { hidden: !total, textContent: `${count(total, "file")} left out` });
  fill(
    $("#problems ul"),
    ...[...first, total > first.length && `And ${number(total - first.length)} more.`]
      .filter(Boolean)
      .map((line) => element("li", {}, line)),
  );
}

/** Follows a key, and returns whether it meant something. */
function press(event) {
  const { target, ctrlKey, metaKey, altKey, repeat } = event;
  const [key, dialog] = [event.key.toLowerCase(), $("dialog[open]")];
  if (altKey || event.isComposing || (dialog && dialog !== $("#viewer"))) return false;
  if (target.matches("input")) {
    if (key !== "escape" && key !== "arrowdown") return false;
    target.blur();
    focusGrid();
    return true;
  }

  const isOnImages = !$("#browser").hidden && grid.ids.length > 0;
  if (ctrlKey || metaKey) {
    if (key === "z" && !event.shiftKey) commands.undo();
    else if (key === "a" && isOnImages) grid.tick(0);
    else return false;
    return true;
  }
  if (isOnImages && grid.move(event)) {
    focusGrid();
    return true;
  }

  const isOnControl = target.matches("button, a");
  const name =
    store.state.classes[DIGITS.indexOf(event.code.startsWith("Digit") && !event.shiftKey ? event.code.at(-1) : key)];
  const action =
    {
      a: commands.accept,
      s: commands.skip,
      x: commands.clear,
      delete: commands.clear,
      z: commands.undo,
      ...(dialog
        ? { e: () => toggleMap("evidence"), d: () => toggleMap("defects") }
        : {
            n: () => $("#class-name").focus(),
            "?": () => $("#help").showModal(),
            "[": () => stepList(-1),
            "]": () => stepList(1),
            escape: () => grid.tick(Infinity),
          }),
      ...(isOnImages && !isOnControl && !dialog && { enter: openViewer, " ": () => grid.toggle(grid.cursor) }),
    }[key] ??
    (name !== undefined && (() => commands.label(name)));
  if (action && !repeat) action(); // A key that is held down must not label a whole row.
  return Boolean(action);
}

function acceptDrops() {
  const [cover, hasFiles] = [$("#dropping"), (event) => event.dataTransfer.types.includes("Files")];
  document.addEventListener("dragover", (event) => {
    if (!hasFiles(event)) return;
    event.preventDefault();
    cover.textContent =
      screen() === "use"
        ? "Drop images to try them"
        : `Drop images to copy them to ${store.state.folders.images}/${store.state.folders.added}`;
    cover.hidden = false;
  });
  cover.ondragleave = () => (cover.hidden = true);
  document.addEventListener("drop", (event) => {
    if (!hasFiles(event)) return;
    event.preventDefault();
    cover.hidden = true;
    (screen() === "use" ? tryImages : addImages)([...event.dataTransfer.files]);
  });
}

function startLabelling(state) {
  const focus = () => (store.state.classes.length || screen() !== "label" ? focusGrid() : $("#class-name").focus());
  $("#title").textContent = state.folders.images.split(/[\\/]/).at(-1);
  document.title = `${$("#title").textContent} · ifr`;
  $("#screens").hidden = $("#show-help").hidden = false;
  $("#show-help").onclick = () => $("#help").showModal();
  $("#show-problems").onclick = () => $("#problems").showModal();
  for (const dialog of document.querySelectorAll("dialog")) {
    dialog.onclick = ({ target }) => target.closest("[data-close]") && dialog.close();
    dialog.onclose = () => focusGrid();
  }
  document.addEventListener("keydown", (event) => press(event) && event.preventDefault());
  window.addEventListener("hashchange", () => {
    draw();
    focus();
  });
  window.addEventListener("beforeunload", (event) => store.numSending && event.preventDefault());
  onChange(draw);
  follow(state);
  focus();
}

function startPredicting(model) {
  $("#sidebar").hidden = $("#browser").hidden = true;
  $("#use").hidden = false;
  drawUse(model);
}

try {
  const state = await get("state").catch((refusal) => (refusal.status === 404 ? null : Promise.reject(refusal)));
  const model = state ? null : await get("model");
  [$("#splash").hidden, $("#app").hidden] = [true, false];
  if (state) startLabelling(state);
  else startPredicting(model);
  acceptDrops();
} catch (refusal) {
  const [title, words] =
    refusal.status === 401 ? ["This page needs its key", NO_KEY] : ["The page cannot start", refusal.message];
  [$("#splash").hidden, $("#app").hidden] = [false, true];
  fill($("#splash"), element("h2", {}, title), element("p", {}, words));
}
