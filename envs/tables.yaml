# For jobs that download, aggregate or draw.
# The versions are those of constraints.txt. The workflow supplies spellscope itself.
channels:
  - conda-forge
dependencies:
  - python=3.15
  - pip
  - pip:
      - httpcore2==2.18.5
      - httpx2==2.18.5
      - huggingface-hub==2.10.0
      - jinja2==3.1.6
      - matplotlib==3.11.2
      - matplotlib-fontja==1.1.0
      - matplotlib-venn==1.1.2
      - numpy==2.6.0
      - pandas==3.1.2
      - pyarrow==27.0.0
      - pydantic==2.14.4
      - safetensors==0.8.0
      - scikit-learn==1.10.0
      - seaborn==0.13.2
      - tenacity==9.3.0
