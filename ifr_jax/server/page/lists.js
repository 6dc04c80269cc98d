// The lists of images that each screen offers, and what to say above each and when it is empty.

import { UNFAMILIAR, guessOf, isOpen, isSkipped, labelOf, labelledIds, store, testOf } from "./store.js";

const allIds = () => store.images.map((image) => image.id);
const nameOf = (id) => store.byId.get(id)?.name ?? "";

/** Sorts by a key that is computed once for each. */
function sorted(ids, keyOf) {
  const pairs = ids.map((id) => [keyOf(id), id]);
  return pairs.sort(([a], [b]) => (a < b ? -1 : a > b ? 1 : 0)).map(([, id]) => id);
}

/** Images that were dropped on this page. They are suggested first. */
export const dropped = [];

/**
 * Each list has a `key`, a `title`, its `members` in any order, a `lead` and words for when it is `empty`. It may have
 * a `rank` to sort by, the `label` whose colour it has, and `showsTests`. New members of one that `grows` join its end.
 */
export function listsOf(screen) {
  return screen === "label" ? labelling() : reviewing();
}

export const inOrder = (list) => (list.rank ? sorted(list.members, list.rank) : list.members);

function labelling() {
  const all = allIds();
  const suggested = [...new Set([...dropped, ...store.state.suggested])].filter((id) => store.byId.has(id));
  const done = store.state.waiting
    ? ["Reading your images…", "More will appear in a moment."]
    : ["Nothing is left to label", "Every image is labelled or skipped."];
  return [
    {
      key: "suggested",
      title: "Suggested",
      members: suggested.filter(isOpen),
      grows: true,
      empty: done,
      lead: "These images teach it the most.",
    },
    {
      key: "unlabelled",
      title: "Unlabelled",
      members: all.filter(isOpen),
      rank: nameOf,
      grows: true,
      empty: done,
      lead: "In order of their names.",
    },
    {
      key: "labelled",
      title: "Labelled",
      members: labelledIds(),
      rank: (id) => `${labelOf(id)}\n${nameOf(id)}`,
      grows: true,
      lead: "The classifier learns from these alone.",
      empty: ["No labels yet", "Start with the suggested images."],
    },
    {
      key: "skipped",
      title: "Skipped",
      members: all.filter(isSkipped),
      grows: true,
      lead: "These are neither learned from nor suggested.",
      empty: ["Nothing is skipped", "Press S on an image that you cannot label."],
    },
  ];
}

function reviewing() {
  if (!store.state.model) return [];
  const [byClass, unfamiliar, flagged] = [new Map(store.state.classes.map((label) => [label, []])), [], []];
  for (const id of allIds().filter(isOpen)) {
    const guess = guessOf(id);
    byClass.get(guess?.label)?.push(id);
    if ((guess?.familiarity ?? 1) < UNFAMILIAR) unfamiliar.push(id);
    if (guess?.isFlagged) flagged.push(id);
  }
  const classes = [...byClass].map(([label, members]) => ({
    key: `class ${label}`,
    title: label,
    label,
    members,
    rank: (id) => (label === store.state.normal ? -guessOf(id).anomaly : guessOf(id).probability),
    lead: "These are guesses, the most doubtful first. Correct the wrong ones, then select and accept the rest.",
    empty: ["No guesses to review", "No unlabelled image is taken for this class."],
  }));
  const defects = {
    key: "flagged",
    title: "Flagged",
    members: flagged,
    rank: (id) => -guessOf(id).anomaly,
    lead: "These may have a defect, the clearest first. Open one to see where.",
    empty: ["Nothing is flagged", "No image that has been searched is unlike the normal ones."],
  };
  return [
    ...classes,
    ...("normal" in store.state.model ? [defects] : []),
    {
      key: "mistakes",
      title: "Likely mistakes",
      showsTests: true,
      rank: (id) => -testOf(id).probability,
      members: labelledIds().filter((id) => testOf(id) && testOf(id).label !== labelOf(id)),
      lead: "When each of these was left out, the classifier disagreed with your label. Either may be wrong; the surest come first.",
      empty: ["No likely mistakes", "The classifier agrees with every label that it could test."],
    },
    {
      key: "unfamiliar",
      title: "Unfamiliar",
      members: unfamiliar,
      rank: (id) => guessOf(id).familiarity,
      lead: "These are unlike all that you have labelled, the strangest first. Some may need a new class.",
      empty: ["Nothing looks unfamiliar", "Every image is like some that you have labelled."],
    },
  ];
}

/** Returns the list of one cell of the confusion matrix. */
export function cellList(given, guessed) {
  return {
    key: JSON.stringify([given, guessed]),
    showsTests: true,
    rank: (id) => -testOf(id).probability,
    members: labelledIds().filter((id) => labelOf(id) === given && testOf(id)?.label === guessed),
    lead: `Labelled “${given}”, and ${given === guessed ? "guessed rightly" : `taken for “${guessed}”`}.`,
    empty: ["This cell is now empty", "Choose another."],
  };
}
