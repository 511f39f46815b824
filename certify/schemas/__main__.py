from certify.schemas import current

for path, text in current().items():
    path.write_text(text, "utf-8")
    print(path)
