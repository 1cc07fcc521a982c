# After `make demo` or `convatlas build`, plain `mkdocs serve`, `build` and `gh-deploy` work here.
INHERIT: atlas/mkdocs.yml
docs_dir: atlas/site_src
