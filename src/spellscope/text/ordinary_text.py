"""Sentences unrelated to spelling, on which an ablation's side effects are measured."""

ORDINARY_TEXTS = (
    "The ferry left the harbour shortly after dawn.",
    "She poured the tea and sat by the window.",
    "Prices rose by three percent over the last year.",
    "Water boils at a lower temperature in the mountains.",
    "The committee will publish its report on Friday.",
    "Add the flour and stir until the mixture is smooth.",
    "He missed the train and had to walk home.",
    "Most birds fly south before the winter begins.",
    "The function returns a list of all open files.",
    "Our team scored twice in the second half.",
    "Please send me the invoice by the end of May.",
    "The war ended with a treaty between the two kings.",
    "Doctors recommend rest and plenty of fluids.",
    "Why did you leave the door open last night?",
    "The court ruled that the contract was not valid.",
    "A triangle has three sides and three angles.",
    "They bought a small house near the river.",
    "Heavy rain is expected across the north tomorrow.",
    "The orchestra played for more than two hours.",
    "Children learn to read at different ages.",
)
