// Shows the concept and the top filters at sampled positions of any image that has a thumbnail.

/** @type {(study: Study, image: ImageFacts) => Promise<Child>} */
async function renderConceptMap(study, image) {
  const layers = study.layers.filter((layer) => layer.noun === "concept").reverse();
  if (!layers.length || image.picture < 0) return false;
  /** @type {ConceptPositions} */
  const { side, width, packed } = await loadData(`spots-${Math.floor(image.picture / study.imagesAShard)}`);
  const container = h("div.columns");

  /** @param {Layer} layer */
  function decodePositions(layer) {
    const base64 = packed[layers.length - 1 - layers.indexOf(layer)][image.picture % study.imagesAShard];
    const values = new Uint16Array(Uint8Array.from(atob(base64), (byte) => byte.charCodeAt(0)).buffer);
    return Array.from({ length: side * side }, (_, index) => {
      const [y, x, concept, ...filters] = values.slice(index * width, (index + 1) * width);
      return { centre: [y, x], concept, filters };
    });
  }

  function renderMap() {
    const layer = layers.find(({ name }) => name === getUrlState().depth) ?? layers[0];
    const positions = decodePositions(layer);
    const [y, x] = getUrlState().spot?.split(",").map(Number) ?? study.shape.map((length) => length / 2);
    const getDistance = ({ centre }) => Math.hypot(centre[0] - y, centre[1] - x);
    const selected = positions.toSorted((a, b) => getDistance(a) - getDistance(b))[0];
    const size = study.shape.slice(0, 2).map((length) => length / 9);
    const renderPin = (position, index) => setPosition(h("button.pin", {
      "aria-pressed": position === selected,
      "aria-label": `Concept ${position.concept}, at row ${position.centre[0]} and column ${position.centre[1]}`,
      onclick: () => {
        updateUrlState({ spot: position.centre });
        renderMap().querySelectorAll(".pin")[index].focus();
      },
    }, String(position.concept)), size.map((length, axis) =>
      Math.min(Math.max(position.centre[axis] - length / 2, 0), study.shape[axis] - length)), size, study.shape);
    return setChildren(container,
      h("span.window", {}, renderImage(study, image), positions.map(renderPin)),
      h("div.tiles", { style: "--side:2" },
        renderFilterCard(study, { layer: study.layers.indexOf(layer), filter: selected.concept }, ""),
        selected.filters.map((filter) => renderFilterCard(study, { layer: layer.sibling, filter }, ""))));
  }

  return renderSection("Concepts by position",
    `The position with the largest activation norm in each of ${side * side} regions of the image, with its concept's index. Choose one for the most active filters there.`,
    layers.length > 1 && h("div.controls", {}, renderSelect("Concepts of", "depth", layers.map(({ name }) => [name, name]), renderMap)),
    renderMap());
}
