// How well it is doing: the estimate in the sidebar, and on the screen "Understand" the confusion matrix.

import { chosenCell, showList } from "./browser.js";
import { $, count, element, fill, number, percent, prose } from "./dom.js";
import { colourOf, isFirstFitDue, labelOf, labelledIds, store, testOf } from "./store.js";

const MAX_CLASSES = 20;
const ENOUGH_TO_JUDGE = 12; // Labels. Fewer seldom beat chance beyond doubt, however good the classifier.
const FEWEST_TESTED = 4; // Two right guesses would read as 100%.
const MEANING =
  "This is for later images, so it differs from the table: it allows for how few labels were tested, and for images taken at another time.";

const note = (words) => element("p", { className: "note" }, ...prose(words));
const verdict = (model) => model.images >= ENOUGH_TO_JUDGE && model.verdict;
const hasFigure = (model) => model.estimate?.images >= FEWEST_TESTED;
const isOnlyNormal = (model) => model.classes.length === 1 && "normal" in model;

/** Returns the estimated accuracy with its interval, or else why there is none. */
function estimate() {
  const { model } = store.state;
  const title = element("h3", {}, "Estimated accuracy");
  if (!model) return [title, note(isFirstFitDue() ? "It is on its way." : "It appears after a few labels.")];
  if (isOnlyNormal(model)) return [element("h3", {}, "Finding defects"), note(model.defects[0])];
  if (!hasFigure(model)) {
    const isEarly = model.estimate || model.images < ENOUGH_TO_JUDGE || !model.advice;
    return [title, note(isEarly ? "Too early to tell. Label a few more of each class." : model.advice)];
  }
  const { accuracy, low, high } = model.estimate;
  return [
    title,
    element(
      "p",
      { className: "figure" },
      element("b", {}, percent(accuracy)),
      element("span", { className: "note" }, `likely ${percent(low)} to ${percent(high)}`),
    ),
    element("div", { className: "interval", "--low": low, "--high": high, "--at": accuracy }),
    verdict(model) && element("p", { className: "error" }, "No better than guessing so far."),
  ];
}

export function drawFindings(screen) {
  const { model } = store.state;
  fill($("#estimate"), ...estimate());
  $("#findings").hidden = screen !== "understand";
  if (screen !== "understand") return;
  $("#findings").classList.toggle("empty", !model);
  if (!model) {
    const words =
      "Once you have labelled a few images of each class, this shows how often the classifier is right, and which classes it confuses.";
    return fill(
      $("#findings"),
      element("h2", {}, "Nothing to measure yet"),
      element("p", {}, words),
      element("a", { href: "#label" }, "Start labelling"),
    );
  }
  const defects = model.defects.slice(isOnlyNormal(model) ? 1 : 0);
  const notes = [verdict(model), hasFigure(model) && MEANING, model.estimate && model.advice, ...defects];
  const card = (...parts) => element("div", { className: "card" }, ...parts);
  fill($("#findings"), card(...estimate(), ...notes.filter(Boolean).map(note)), card(...matrix()));
}

function matrix() {
  const tested = labelledIds().filter(testOf);
  const title = element("h3", {}, "What it confuses");
  if (!tested.length)
    return [
      title,
      element(
        "p",
        { className: "note" },
        "This needs two classes with several images, so that some can be left out and guessed.",
      ),
    ];

  const rows = Map.groupBy(tested, labelOf);
  const errors = Map.groupBy(
    tested.filter((id) => labelOf(id) !== testOf(id).label).flatMap((id) => [labelOf(id), testOf(id).label]),
    (label) => label,
  );
  const worst = new Set(
    store.state.classes
      .toSorted((a, b) => (errors.get(b)?.length ?? 0) - (errors.get(a)?.length ?? 0))
      .slice(0, MAX_CLASSES),
  );
  const classes = store.state.classes.filter((label) => worst.has(label));
  const heading = (label, scope) =>
    element(
      "th",
      { scope, title: label },
      element("div", {}, element("span", { className: "dot", "--colour": colourOf(label) }), element("bdi", {}, label)),
    );

  function cell(given, guessed) {
    const size = rows.get(given)?.filter((id) => testOf(id).label === guessed).length;
    if (!size) return element("td");
    const key = JSON.stringify([given, guessed]);
    const properties = {
      className: given === guessed ? "right" : "wrong",
      "--share": size / rows.get(given).length,
      "aria-label": `${count(size, "image")} labelled ${given} and guessed ${guessed}`,
      "aria-pressed": key === JSON.stringify(chosenCell()),
      onclick: () => {
        showList(key);
        drawFindings("understand");
      },
    };
    return element("td", {}, element("button", properties, number(size)));
  }

  const some =
    classes.length < store.state.classes.length ? ` These are the ${MAX_CLASSES} most confused classes.` : "";
  return [
    title,
    element(
      "p",
      { className: "note" },
      `Each labelled image was left out and guessed. A row is your label, and a column the guess. Click a cell to see its images.${some}`,
    ),
    element(
      "table",
      { className: "matrix" },
      element("tr", {}, element("td"), ...classes.map((label) => heading(label, "col"))),
      ...classes.map((given) =>
        element("tr", {}, heading(given, "row"), ...classes.map((guessed) => cell(given, guessed))),
      ),
    ),
  ];
}
