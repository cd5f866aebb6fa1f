// Inputs that are bound to a part of the address. Each has a `node`, and a `sync` that follows the address.
// One with a `problem` says there what it cannot read.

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

/** A filter that cannot be read lets nothing pass, as unfiltered figures would be taken for its result. */
function checkedControl(name, label, attributes, isReadable, advice) {
  const { node, sync } = textControl(name, label, attributes);
  const problem = () => !isReadable(route[name]) && `${label}: “${route[name]}” cannot be read. ${advice}`;
  const syncAndMark = () => {
    sync();
    node.setAttribute("aria-invalid", Boolean(problem()));
  };
  return { node, sync: syncAndMark, problem };
}

function stepsControl(name) {
  const advice = "Give a step, or a range such as 10-20.";
  return checkedControl(
    name,
    "Steps",
    { size: 6, title: advice },
    (text) => !rangeOf(text)?.some(Number.isNaN),
    advice,
  );
}

function numberControl(name, label) {
  const isReadable = (text) => !Number.isNaN(numberIn(text));
  return checkedControl(name, label, { size: 7 }, isReadable, "Give a number, such as 0.5 or -1.");
}

/** Shows a filter that a link has set, for as long as `text` gives one, and drops the `names` when it is pressed. */
function chipControl(names, text) {
  const drop = () => amend(Object.fromEntries(names.map((name) => [name, null])));
  const node = el("button.chosen.chip", { type: "button", onclick: drop });
  return { node, sync: () => Object.assign(node, { hidden: !text(), textContent: `${text()} ×` }) };
}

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
  const alert = el("p.problem", { role: "alert" });
  const sync = () => {
    controls.forEach((each) => each.sync());
    const problems = controls.map((each) => each.problem?.()).filter(Boolean);
    refill(alert, problems, () => problems.join(" "));
  };
  return {
    node: el(
      "div.toolbar",
      controls.map((each) => each.node),
      alert,
    ),
    sync,
  };
}

/** A button for each of two values, which `texts` names. `flip` chooses the other. */
function switchControl(name, texts, key) {
  const values = Object.keys(texts);
  const buttons = values.map((value) =>
    el("button", { type: "button", title: `Key: ${key}`, onclick: () => adopt(name, value) }, texts[value]),
  );
  const sync = () => buttons.forEach((button, n) => button.setAttribute("aria-pressed", route[name] === values[n]));
  const flip = () =>
    adopt(
      name,
      values.find((value) => value !== route[name]),
    );
  return { node: el("span.switch", buttons), sync, flip };
}
