# Each build adds site_name and nav. No setting here may cause a request to another host.
docs_dir: site_src
site_dir: site
use_directory_urls: false
theme:
  name: material
  font: false
  favicon: assets/icon.svg
  logo: assets/icon.svg
  features: [navigation.footer, navigation.sections]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      primary: custom
      accent: custom
      toggle: {icon: material/weather-night, name: Switch to dark}
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: custom
      accent: custom
      toggle: {icon: material/weather-sunny, name: Switch to light}
plugins:
  - search: {separator: '[\s_\-/.,:!?()\[\]"]+'}
  - offline
markdown_extensions: [attr_list, tables]
extra:
  generator: false
  polyfills: [assets/vendor/iframe-worker/shim.js]
extra_templates: [404.html]  # replaces the theme's, which links to the host's root
extra_css:
  - assets/theme.css
  - assets/pictures.css
  - assets/figures.css
  - assets/views.css
  - assets/print.css
extra_javascript:
  - assets/core.js
  - assets/router.js
  - assets/pictures.js
  - assets/receptive_field.js
  - assets/heatmap.js
  - assets/layer.js
  - assets/filter.js
  - assets/classes.js
  - assets/photos.js
  - assets/images.js
  - assets/concept_map.js
  - assets/comparison.js
  - assets/search.js
