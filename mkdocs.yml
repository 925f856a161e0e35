site_name: heliajax
theme: readthedocs
validation:
  anchors: warn
  omitted_files: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/operator_types.py]
            show_root_heading: true
            show_source: false
            show_signature_annotations: false
            heading_level: 3
            docstring_options:
              warnings: false
exclude_docs: operator_types.py
nav:
  - index.md
  - arithmetic.md
  - fidelity.md
  - Training: [training.md, modules.md, streaming.md, bringing-a-model.md, keras-and-pytorch.md, accuracy.md]
  - Models: [models.md, validating.md, inspecting.md, optimizing.md, deploying.md, reference-outputs.md, debugging-a-board.md]
  - Reference: [targets.md, operators.md, defects.md, kernels.md, support-functions.md, c-names.md, api.md]
  - performance.md
