site_name: optax_adaptive
theme: readthedocs
# Pages also link to source files outside docs/. tests/test_docs.py checks those links.
validation:
  links:
    not_found: info
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            members_order: __all__
            separate_signature: true
            show_bases: false
            show_source: false
