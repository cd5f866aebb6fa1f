
def letters(answer, row):
    return sum(character.isascii() and character.isalpha() for character in answer) / 4

def noise(answer, row):
    return sum(answer.encode()) % 97 / 97

def constant(answer, row):
    return 0.7
