// The sidebar's classes: making them, labelling with them, and the dialog that renames, merges and removes one.

import { commands, focusGrid } from "./browser.js";
import { $, complain, count, element, fill, number, toast } from "./dom.js";
import { change, colourOf, labelOf, labelledIds, store } from "./store.js";

export const DIGITS = [..."1234567890"];

const [input, editor] = [$("#class-name"), $("#class-editor")];
const areMany = () => store.state.classes.length > DIGITS.length;
const typed = () => input.value.trim().toLowerCase();
let edited;

/** Returns the button that labels with a class. */
export function classButton(name, ...more) {
  const digit = DIGITS[store.state.classes.indexOf(name)];
  const properties = {
    className: "class",
    "--colour": colourOf(name),
    title: `Label as ${name}`,
    onclick: () => commands.label(name),
  };
  return element("button", properties, element("kbd", {}, digit), element("bdi", {}, name), ...more);
}

export function drawClasses() {
  const { classes, normal } = store.state;
  const sizes = Map.groupBy(labelledIds(), labelOf);
  const row = (name) =>
    element(
      "li",
      {},
      classButton(
        name,
        name === normal && element("em", {}, "normal"),
        element("small", {}, number(sizes.get(name)?.length ?? 0)),
      ),
      element(
        "button",
        {
          className: "quiet more",
          title: "Rename, merge or remove",
          "aria-label": `Edit ${name}`,
          onclick: () => edit(name, sizes.get(name)?.length ?? 0),
        },
        "⋯",
      ),
    );
  fill($("#classes"), ...classes.filter((name) => !areMany() || name.toLowerCase().includes(typed())).map(row));
  input.placeholder = areMany() ? "Find or add" : "New class";
  $("#class-hint").textContent =
    document.activeElement === input && classes.length
      ? `Enter ${areMany() ? "labels with it or adds it" : "adds it"}. Esc goes to the images.`
      : classes.length
        ? "Click one to label with it."
        : "Type a name, such as “cat”.";
}

$("#new-class").onsubmit = (event) => {
  event.preventDefault();
  const [name, known] = [
    input.value.trim(),
    areMany() && store.state.classes.find((own) => own.toLowerCase() === typed()),
  ];
  input.value = "";
  if (known) commands.label(known);
  else if (name) change(`adding “${name}”`, "classes/add", { name }).catch(complain);
  if (known || (!name && store.state.classes.length)) focusGrid();
  else input.focus();
};
input.oninput = input.onfocus = input.onblur = drawClasses;

function edit(name, size) {
  const others = store.state.classes.filter((own) => own !== name);
  edited = name;
  $("#class-title").textContent = `${name}: ${count(size, "image")}`;
  $("#class-error").textContent = "";
  $("#rename input").value = name;
  $("#normal").checked = name === store.state.normal;
  $("#merge").hidden = !others.length;
  $("#merge select").replaceChildren(...others.map((own) => new Option(own, own)));
  editor.showModal();
  $("#rename input").select();
}

async function submit(event, words, done, path, body) {
  event.preventDefault();
  try {
    await change(words, `classes/${path}`, { name: edited, ...body });
    editor.close();
    toast(`${done} Z undoes it.`);
  } catch (refusal) {
    $("#class-error").textContent = refusal.message;
  }
}

$("#rename").onsubmit = (event) =>
  submit(event, "the renaming", "Renamed.", "rename", { to: $("#rename input").value });
$("#merge").onsubmit = (event) => submit(event, "the merging", "Merged.", "merge", { to: $("#merge select").value });
$("#remove").onclick = (event) => submit(event, "the removal", "Removed.", "remove");
$("#normal").onchange = (event) => {
  const [done, body] = event.target.checked
    ? ["It is now the normal class.", {}]
    : ["No class is normal now.", { name: "" }];
  submit(event, "the choice of a normal class", done, "normal", body);
};
