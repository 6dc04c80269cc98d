// The list of images in view, and the commands that label them.
//
// A list keeps its order while it is in view, so that no image moves from under the hand that is about to label it.

import { upload } from "./api.js";
import { $, chooseFiles, complain, count, element, fill, number, toast } from "./dom.js";
import { Grid } from "./grid.js";
import { cellList, dropped, inOrder, listsOf } from "./lists.js";
import {
  canUndo,
  colourOf,
  guessOf,
  isFirstFitDue,
  isOpen,
  isSkipped,
  labelOf,
  setLabels,
  skip,
  store,
  undo,
  until,
} from "./store.js";
import { drawViewer, openViewer } from "./viewer.js";

export const grid = new Grid($("#grid"), drawSelection, () => grid.current && openViewer());

const chosenKeys = {}; // The list that each screen last showed. For "understand" it is a cell of the matrix.
let screen, lists, list, shownKey;

export const chosenCell = () => chosenKeys.understand && JSON.parse(chosenKeys.understand);

export function showList(key) {
  chosenKeys[screen] = key;
  shownKey = null;
  drawBrowser(screen);
}

export function stepList(step) {
  if (screen !== "understand" && list) showList(lists.at((lists.indexOf(list) + step) % lists.length).key);
}

export function drawBrowser(name) {
  screen = name;
  const cell = store.state.model && chosenCell();
  lists = screen === "understand" ? (cell ? [cellList(...cell)] : []) : screen === "use" ? [] : listsOf(screen);
  $("#browser").hidden = screen === "use" || (screen === "understand" && !cell);
  list =
    lists.find((own) => own.key === chosenKeys[screen]) ??
    lists.find((own) => screen === "label" || own.members.length) ??
    lists[0];
  chosenKeys[screen] = list?.key;

  const sought = screen === "label" ? $("#search").value.trim().toLowerCase() : "";
  const isSought = (id) => !sought || store.byId.get(id)?.name.toLowerCase().includes(sought);
  const [key, members, shown] = [
    JSON.stringify([screen, list?.key, sought]),
    list?.members.filter(isSought) ?? [],
    new Set(grid.ids),
  ];
  const isNew = key !== shownKey || !grid.ids.length;
  if (isNew) grid.show(list ? inOrder({ ...list, members }) : []);
  else if (list?.grows) grow(members.filter((id) => !shown.has(id)));
  const now = new Set(members);
  const isStale =
    !isNew &&
    list &&
    !list.grows &&
    (members.some((id) => !shown.has(id)) || grid.ids.some((id) => isOpen(id) && !now.has(id)));
  shownKey = key;
  grid.showsTests = Boolean(list?.showsTests);

  $("#refresh").hidden = !isStale;
  $("#search").hidden = $("#add-images").hidden = screen !== "label";
  $("#browser .toolbar").hidden = screen === "understand" || !list;
  $("#browser footer").hidden = !grid.ids.length && !canUndo();
  $("#grid").hidden = !grid.ids.length;
  $("#nothing").hidden = grid.ids.length > 0;
  fill($("#lists"), ...(screen === "understand" ? [] : lists.map(chip)));
  fill($("#lead"), grid.ids.length > 0 && lead());
  if (!grid.ids.length) drawNothing(sought);
  drawSelection();
}

/** Adds images at the end. If the cursor was waiting on the last, it goes on to them. */
function grow(ids) {
  const isWaiting = ids.length && grid.cursor === grid.ids.length - 1 && !isOpen(grid.current) && isOpen(ids[0]);
  grid.ids = grid.ids.concat(ids);
  if (isWaiting && !$("#viewer").open) grid.moveTo(grid.cursor + 1);
}

function chip(own) {
  const properties = {
    className: "chip",
    "aria-pressed": own === list,
    "data-key": own.key,
    onclick: () => showList(own.key),
  };
  const dot = own.label !== undefined && element("span", { className: "dot", "--colour": colourOf(own.label) });
  const size = own.key !== "suggested" && element("small", {}, number(own.members.length));
  return element("button", properties, dot, element("bdi", {}, own.title ?? ""), size);
}

/** Until there is a classifier, the line above the grid says what to do next. */
function lead() {
  const { classes, model } = store.state;
  if (screen !== "label" || list.key !== "suggested") return list.lead;
  const step = (title, words) => element("span", { className: "step" }, element("b", {}, title), words);
  if (isFirstFitDue()) return step("The first guesses are on their way. ", "They take longest; go on labelling.");
  if (!model && classes.length < 2)
    return step(
      "First, name your classes. ",
      `Look through these images, and add ${classes.length ? "another" : "each"} kind that you want to tell apart.`,
    );
  if (!model)
    return step(
      "Now label the outlined image. ",
      "Click its class, or press Esc and then that class’s number. Guesses begin once two classes have an image.",
    );
  return `${list.lead} Give each its class, or accept the dashed guess.`;
}

function whyNothing(sought) {
  if (!store.images.length && !store.state.waiting) {
    const button = element("button", { className: "primary", onclick: () => chooseFiles(addImages) }, "Choose images");
    return ["No images yet", "The folder has none that can be read. Drop some on this page.", button];
  }
  if (!list && isFirstFitDue()) return ["The first guesses are on their way", "They take longest."];
  if (!list) {
    const link = element("a", { href: "#label" }, "Start labelling");
    return ["No guesses yet", "Label an image of each of two classes, and every other image gets a guess.", link];
  }
  return sought ? ["No file has that name", `None in this list has “${sought}” in it.`] : list.empty;
}

function drawNothing(sought) {
  const [title, words, action] = whyNothing(sought);
  fill($("#nothing"), element("h2", {}, title), element("p", {}, words), action);
}

const isAcceptable = (id) => labelOf(id) === null && guessOf(id)?.label;

function drawSelection() {
  const [{ chosen, ticked }, numGuesses] = [grid, grid.chosen.filter(isAcceptable).length];
  grid.draw();
  $("#selected").textContent = ticked.size
    ? `${number(ticked.size)} selected`
    : chosen.length
      ? `${number(grid.cursor + 1)} of ${number(grid.ids.length)}`
      : "";
  $("#select-rest").textContent = ticked.size ? "Select none" : grid.cursor ? "Select from here on" : "Select all";
  $("#select-rest").hidden = !chosen.length;
  $("#accept span").textContent = numGuesses > 1 ? `Accept ${number(numGuesses)} guesses` : "Accept guess";
  $("#accept").disabled = !numGuesses;
  $("#skip").disabled = chosen.every(isSkipped);
  $("#clear").disabled = chosen.every(isOpen);
  $("#undo").disabled = !canUndo();
  drawViewer();
}

/** Returns the images that a command is for. In the large view that is the one shown, whatever is ticked. */
const targets = () => ($("#browser").hidden ? [] : $("#viewer").open ? [grid.current] : grid.chosen);

/** Carries out a command, and moves on to the next image that needs one. */
function apply(ids, command, done) {
  if (!ids.length) return;
  const [wasOpen, isRun] = [isOpen(grid.current), grid.ticked.size && !$("#viewer").open];
  const last = isRun ? grid.ids.findLastIndex((id) => grid.ticked.has(id)) : grid.cursor;
  if (isRun) grid.ticked.clear();
  command(ids);
  if (ids.length > 1) toast(`${done} ${count(ids.length, "image")}. Z undoes it.`);
  const next = grid.ids.findIndex((id, place) => place > last && (isOpen(id) || !wasOpen));
  grid.moveTo(next < 0 ? grid.cursor : next);
}

export const commands = {
  label(name) {
    if (!targets().length) toast("Choose an image first, and then its class.");
    apply(targets(), (ids) => setLabels(ids.map((id) => [id, name])), "Labelled");
  },
  accept() {
    const ids = targets().filter(isAcceptable);
    apply(ids, () => setLabels(ids.map((id) => [id, guessOf(id).label])), "Accepted the guesses for");
  },
  skip() {
    const ids = targets().filter((id) => !isSkipped(id));
    apply(ids, skip, "Skipped");
  },
  clear() {
    const ids = targets().filter((id) => !isOpen(id));
    if (ids.length) setLabels(ids.map((id) => [id, null]));
  },
  undo() {
    const place = grid.ids.indexOf(undo()[0]);
    if (place >= 0) grid.moveTo(place);
  },
};

/** Copies files to the folder, one at a time so that a bad one stops no other. */
export async function addImages(files) {
  const [ids, refusals] = [[], []];
  for (const [place, file] of files.entries()) {
    toast(`Adding ${place + 1} of ${count(files.length, "file")}…`);
    await upload("images", file).then(
      ({ id }) => ids.push(id),
      (refusal) => refusals.push(refusal),
    );
  }
  const { images, added } = store.state.folders;
  const copied = ids.length ? `Added ${count(ids.length, "image")} to ${images}/${added}. ` : "";
  if (refusals.length)
    complain(new Error(`${copied}${count(refusals.length, "file")} left out: ${refusals[0].message}`));
  else toast(copied);
  if (!ids.length) return;
  await until(() => ids.every((id) => store.byId.has(id)));
  dropped.unshift(...ids);
  location.hash = screen = "label";
  showList("suggested");
}

/** After a click, the keys are for the images again. */
export const focusGrid = (event) => (!event || event.detail) && !$("#viewer").open && $("#grid").focus();

for (const name of ["accept", "skip", "clear", "undo"]) $(`#${name}`).onclick = () => commands[name]();
$("#select-rest").onclick = () => grid.tick(grid.ticked.size ? Infinity : grid.cursor);
$("#refresh").onclick = () => showList(list.key);
$("#search").oninput = () => drawBrowser(screen);
$("#add-images").onclick = () => chooseFiles(addImages);
for (const part of ["#lists", "#refresh", "#browser footer", "#classes", "#findings"])
  $(part).addEventListener("click", focusGrid);
