load_from:
  - python_file:
      relative_path: definitions.py
      location_name: robomind_assets
