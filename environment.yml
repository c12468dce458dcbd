name: elasticboard
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python >=3.10,<3.14
  - pytorch >=2.9
  - panel >=1.9,<1.10
  - bokeh >=3.9,<3.10
  - cloudpickle >=3
  - msgspec >=0.19
  - numpy >=1.26
  - nvidia-ml-py >=12.535
  - pandas >=2.2
  - prometheus_client >=0.20
  - psutil >=6
  - requests >=2.33
  - jupyterlab
  - pip
  - pip:
      - apprise>=2.4,<3
      - etcd3==0.12.0
      - --editable .
