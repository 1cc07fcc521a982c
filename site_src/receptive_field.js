// Makes the receptive-field figure interactive: the pointer or the arrow keys select a cell.
const ARROW_MOVES = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };

/** @param {HTMLElement} panel */
function parsePanel(panel) {
  const queryChild = (selector) => /** @type {HTMLElement} */ (panel.querySelector(selector));
  /** @type {{grid: number[], windows: number[][][]}} */
  const { grid, windows } = JSON.parse(String(panel.dataset.shape));
  return { grid, windows, name: queryChild("b").textContent, cells: queryChild(".cells"), fieldBox: queryChild(".seen"), sizeLabel: queryChild(".span") };
}

/** @param {Element} figure */
function initFieldFigure(figure) {
  const panels = [...figure.querySelectorAll("div.panel")].map((panel) => parsePanel(/** @type {HTMLElement} */ (panel)));
  const status = h("p.hint", { role: "status" });

  function selectCell(panelIndex, cell) {
    for (const { grid, windows, fieldBox, sizeLabel } of panels) {
      const [size, stride, offset] = windows[panelIndex] ?? [];
      fieldBox.hidden = !size;
      sizeLabel.textContent = size ? `field: ${size.join(" × ")}` : "";
      if (size) setPosition(fieldBox, cell.map((coordinate, axis) => Math.floor(offset[axis] + coordinate * stride[axis])), size, grid);
    }
    const [pixels] = panels[panels.length - 1].windows[panelIndex];
    status.textContent = `Row ${cell[0]}, column ${cell[1]} of ${panels[panelIndex].name} has a receptive field of ${pixels.join(" × ")} pixels.`;
  }

  for (const [panelIndex, { grid, cells, name }] of panels.slice(0, -1).entries()) {
    let cell = grid.map((side) => Math.floor(side / 2));
    const moveTo = (requested) => {
      cell = requested.map((coordinate, axis) => Math.min(Math.max(Math.floor(coordinate), 0), grid[axis] - 1));
      selectCell(panelIndex, cell);
    };
    /** @param {PointerEvent} event */
    const handlePointer = ({ clientX, clientY }) => {
      const { top, left, height, width } = cells.getBoundingClientRect();
      moveTo([(grid[0] * (clientY - top)) / height, (grid[1] * (clientX - left)) / width]);
    };
    /** @param {KeyboardEvent} event */
    const onkeydown = (event) => {
      const move = ARROW_MOVES[event.key];
      if (!move) return;
      event.preventDefault();
      moveTo(cell.map((coordinate, axis) => coordinate + move[axis]));
    };
    Object.assign(cells, {
      tabIndex: 0, role: "application", ariaLabel: `Cells of ${name}`,
      onpointermove: handlePointer, onpointerdown: handlePointer, onfocus: () => moveTo(cell), onkeydown,
    }).classList.add("pointable");
  }
  figure.after(status);
  figure.querySelector(".invitation")?.removeAttribute("hidden");
}

document.addEventListener("DOMContentLoaded", () => document.querySelectorAll(".fields").forEach(initFieldFigure));
