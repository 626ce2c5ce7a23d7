function showEvidence(button) {
  const section = button.closest(".document");
  const source = section.querySelector(".source");
  const offsets = button.dataset.offsets.split(" ").filter(Boolean);
  const marks = offsets.map(offset => source.querySelector(`[data-offset="${offset}"]`));
  const isRepeated = button.ariaPressed === "true";
  const current = marks[isRepeated ? (marks.findIndex(mark => mark.ariaCurrent) + 1) % marks.length : 0];
  for (const other of section.querySelectorAll("button")) {
    other.ariaPressed = String(other === button);
  }
  for (const mark of source.querySelectorAll("mark")) {
    mark.classList.toggle("selected", marks.includes(mark));
    mark.ariaCurrent = mark === current ? "true" : null;
  }
  if (current) {
    // Center it in its pane first, so that the page scrolls only if the pane is out of view.
    source.scrollTop = current.offsetTop - Math.max(0, source.clientHeight - current.offsetHeight) / 2;
    current.scrollIntoView({ block: "nearest" });
  }
}

for (const button of document.querySelectorAll(".summary button")) {
  button.addEventListener("click", () => showEvidence(button));
}
