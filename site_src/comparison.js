// The images on which two models' predictions differ, each with both models' heat maps.

const PAIRS_PER_PAGE = 12;

views.comparison = async ({ studies: references, groups }) => {
  /** @type {Study[]} */
  const studies = await Promise.all(references.map(({ slug }) => loadData("study", getDataUrl(slug))));
  for (const { imageSheets, slug } of studies) if (imageSheets) imageSheets.folder ||= `../${slug}/`;
  const titles = { broken: "Broken", fixed: "Fixed", differing: "All with different predictions" };
  const [results, controls] = [h("div"), h("div.controls")];

  /** @param {number} index */
  async function renderPair(index) {
    const details = await Promise.all(studies.map((study) => loadImageDetails(study, index)));
    return h("figure", {},
      h("span.beside", {}, studies.map((study, modelIndex) =>
        h("a.card", { href: `../${study.slug}/${buildUrl({ image: details[modelIndex].name }, "images.html")}` },
          renderOverlay(study, details[modelIndex], 0, 128),
          h("span.caption", {}, h("b", {}, modelIndex ? "New: " : "Old: "), renderPrediction(study, details[modelIndex]))))),
      h("figcaption", {}, h("small", {}, details[0].name)));
  }

  async function renderPage() {
    const images = groups[getUrlState().show ?? Object.keys(groups)[0]] ?? [];
    const { visible, links } = paginate(images, PAIRS_PER_PAGE);
    setChildren(controls, renderSelect("Show", "show", Object.entries(groups).map(([key, indices]) =>
      [key, `${titles[key]} (${indices.length.toLocaleString("en")})`]), () => renderPage().then(() => controls.querySelector("select").focus())));
    setChildren(results, h("div.row.large", {}, await Promise.all(visible.map(renderPair))), links);
    for (const link of results.querySelectorAll(".pages a")) link.hash = "images";
  }

  await renderPage();
  setChildren(queryElement("#view"), controls, results);
  document.getElementById(location.hash.slice(1))?.scrollIntoView();
};
