// Sections that fold. The address names those that are not as they start, under `open` or `shut`.

const sectionStates = new WeakMap();

function isSectionOpen(name, startsOpen) {
  return startsOpen ? !namesIn(route.shut).includes(name) : namesIn(route.open).includes(name);
}

/** `show` is called whenever the section opens. */
function foldable(spec, name, title, startsOpen, show) {
  const set = (isOpen) => {
    const list = startsOpen ? "shut" : "open";
    const names = namesIn(route[list]).filter((each) => each !== name);
    if (isOpen !== startsOpen) names.push(name);
    amend({ [list]: names.join(NAME_SEPARATOR) });
  };
  const onclick = (event) => {
    event.preventDefault();
    set(!details.open);
  };
  // The browser opens a section by itself when its own search finds something there.
  const ontoggle = () => details.isConnected && details.open !== isSectionOpen(name, startsOpen) && set(details.open);
  const details = el(spec, { "data-section": name, ontoggle }, el("summary", { onclick }, title), el("div"));
  sectionStates.set(details, { name, startsOpen, show });
  return details;
}

/** A section whose content is built when it is first opened. */
function folded(name, title, content, startsOpen = false, spec = "details") {
  const details = foldable(spec, name, title, startsOpen, () => refill(details.lastChild, "built", content));
  syncSection(details);
  return details;
}

function syncSection(details) {
  const { name, startsOpen, show } = sectionStates.get(details);
  const isOpen = isSectionOpen(name, startsOpen);
  if (isOpen === details.open) return;
  details.open = isOpen;
  if (isOpen) show();
}

const syncSections = (node) => node.querySelectorAll("details[data-section]").forEach(syncSection);
