// Adds images, photos and classes to the theme's search, whose own index would be too large with them.
const MAX_RESULTS_PER_KIND = 5;

/** @type {(query: string, site: {slug: string, name: string, pages: string[]}, studyCount: number) => Promise<Child>} */
async function searchStudy(query, { slug, name, pages }, studyCount) {
  const dataUrl = getDataUrl(slug);
  /** @type {Study} */
  const study = await loadData("study", dataUrl);
  const matches = createMatcher(query);
  const renderLink = (page, params, text, detail) => h("a.found", { href: new URL(`${slug}/${buildUrl(params, `${page}.html`)}`, siteRoot) },
    h("b", {}, text), " ", h("small", {}, detail, studyCount > 1 && ` (${name})`));
  const renderResults = (page, items, renderItem) => [items.slice(0, MAX_RESULTS_PER_KIND).map(renderItem),
    items.length > MAX_RESULTS_PER_KIND && renderLink(page, { name: query }, `All ${items.length.toLocaleString("en")} ${page}`, `that match "${query}"`)];

  const images = pages.includes("images") ? (await loadImageRows(dataUrl)).filter((image) => matches(image.name)) : [];
  const groups = pages.includes("classes") ? (await loadData("classes", dataUrl)).classes.group : [];
  const photos = pages.includes("photos") ? study.photos.filter((photo) => matches(photo.name)) : [];
  return [
    renderResults("classes", groups.filter((group) => matches(study.names[group])),
      (group) => renderLink("classes", { class: group }, study.names[group], "class")),
    renderResults("photos", photos, (photo) => renderLink("photos", { photo: photo.name }, photo.name, "photo")),
    renderResults("images", images, (image) => renderLink("images", { image: image.name }, image.name, renderPrediction(study, image))),
  ];
}

document.addEventListener("DOMContentLoaded", () => {
  // The theme gives its search dialog no accessible name.
  document.querySelector(".md-search")?.setAttribute("aria-label", "Search");
  const input = /** @type {HTMLInputElement | null} */ (document.querySelector(".md-search__input"));
  const results = h("div");
  document.querySelector(".md-search-result__meta")?.before(results);
  input?.addEventListener("input", async () => {
    const query = input.value.trim();
    const studies = query.length > 1 ? await loadData("studies", new URL("assets/", siteRoot)) : [];
    const links = await Promise.all(studies.map((site) => searchStudy(query, site, studies.length)));
    if (input.value.trim() === query) setChildren(results, links);
  });
});
