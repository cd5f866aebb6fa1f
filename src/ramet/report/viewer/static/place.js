// Where the reader is within a view: the scroll positions and the keyboard's focus. Back and Esc return there.

const FOCUSABLE = "a, button, input, select, summary, [tabindex]";
const SCROLLING = ".scrolls, .prompt";

/** A view is built anew on return, and may have gained elements, so they are known again by what they say. */
function labelOf(node) {
  const section = node.closest("[data-section]")?.dataset.section;
  const text = node.matches("summary") ? "" : (node.getAttribute("aria-label") ?? node.textContent.slice(0, 80));
  return JSON.stringify([section, node.tagName, text]);
}

const labelled = (view, label) => [...view.node.querySelectorAll(FOCUSABLE)].filter((node) => labelOf(node) === label);

function placeIn(view) {
  const boxes = [...view.node.querySelectorAll(SCROLLING)].map((box) => [box.scrollLeft, box.scrollTop]);
  const place = { scroll: scrollY, boxes, own: view.place?.(), focus: null };
  const focused = document.activeElement?.closest(".scroller") ?? document.activeElement;
  if (view.node.contains(focused)) {
    const label = labelOf(focused);
    const { top, bottom } = focused.getBoundingClientRect();
    const isInSight = bottom > 0 && top < innerHeight;
    place.focus = { label, nth: labelled(view, label).indexOf(focused), top: isInSight ? top : null };
  }
  return place;
}

/** False while the view still waits for what it showed there. */
function returnTo(view, { scroll, boxes, own, focus }) {
  if (view.returnTo?.(own) === false) return false;
  view.node.querySelectorAll(SCROLLING).forEach((box, n) => box.scrollTo(...(boxes[n] ?? [0, 0])));
  scrollTo(0, scroll);
  const focused = focus && labelled(view, focus.label)[focus.nth];
  if (!focused) return true;
  focused.focus({ preventScroll: true });
  // A run that goes on may have added findings or charts above it.
  if (focus.top !== null) scrollBy(0, Math.round(focused.getBoundingClientRect().top - focus.top));
  return true;
}
