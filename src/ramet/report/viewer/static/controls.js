// Inputs that are bound to a part of the address. Each has a `node`, and a `sync` that follows the address.

const TYPING_MS = 150;

function textControl(name, label, attributes = {}) {
  let timer = null;
  const commit = () => {
    clearTimeout(timer);
    if (timer !== null && node.isConnected) amend({ [name]: node.value });
    timer = null;
  };
  const node = el("input", {
    type: "text",
    placeholder: label,
    "aria-label": label,
    spellcheck: "false",
    ...attributes,
    oninput: () => {
      clearTimeout(timer);
      timer = setTimeout(commit, TYPING_MS);
    },
    onblur: commit,
  });
  const sync = () => {
    if (timer === null && node.value !== (route[name] ?? "")) node.value = route[name] ?? "";
  };
  return { node, sync };
}

const searchControl = (name, label) => textControl(name, label, { type: "search", class: "wide" });
const stepsControl = (name) => textControl(name, "Steps", { size: 6, title: "A step, or a range such as 10-20" });

/** `choices` gives [value, text] pairs, beside the default that `label` names. */
function choiceControl(name, label, choices) {
  const node = el("select", { "aria-label": label, onchange: () => amend({ [name]: node.value }) });
  const sync = () => {
    const value = route[name] ?? "";
    const pairs = [["", label], ...choices()];
    if (!pairs.some(([each]) => each === value)) pairs.push([value, value]);
    refill(node, pairs, () => pairs.map(([each, text]) => el("option", { value: each }, text)));
    node.value = value;
    node.hidden = pairs.length < 2;
    node.classList.toggle("chosen", Boolean(value));
  };
  return { node, sync };
}

/** One value is no choice. */
const choicesOf = (values, text = String) => (values.length > 1 ? values.map((value) => [value, text(value)]) : []);

function toolbar(...controls) {
  return {
    node: el(
      "div.toolbar",
      controls.map((each) => each.node),
    ),
    sync: () => controls.forEach((each) => each.sync()),
  };
}

/** Two buttons for a preference that is on or off. */
function switchControl(name, off, on, key) {
  const buttons = [off, on].map((text, place) =>
    el("button", { type: "button", title: `Key: ${key}`, onclick: () => prefer({ [name]: Boolean(place) }) }, text),
  );
  const sync = () =>
    buttons.forEach((button, place) =>
      button.setAttribute("aria-pressed", Boolean(preferences[name]) === Boolean(place)),
    );
  return { node: el("span.switch", buttons), sync };
}
